<?xml version="1.0"?>
<!DOCTYPE suppressions PUBLIC "-//Checkstyle//DTD SuppressionFilter Configuration 1.2//EN"
  "https://checkstyle.org/dtds/suppressions_1_2.dtd">
<suppressions>
  <!-- Google's rules take the lower case of a summary that is one {@return ...} tag for a fault. -->
  <suppress checks="SummaryJavadoc" message="Forbidden summary fragment" files="src[/\\]main"/>
</suppressions>
