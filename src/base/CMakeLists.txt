pumice_layer(base third_party::fmt Threads::Threads ${CMAKE_DL_LIBS})
