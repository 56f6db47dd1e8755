pumice_layer(base third_party::fmt third_party::hash_map Threads::Threads ${CMAKE_DL_LIBS}
             $<$<PLATFORM_ID:Windows>:ntdll>)
