# Run at every build, as a script, so that results name the commit that was measured. OUTPUT is
# touched only when its contents change.
execute_process(COMMAND git describe --always --dirty --exclude=* WORKING_DIRECTORY ${SOURCE}
                OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT commit)
  set(commit unknown)
endif()
configure_file(${SOURCE}/cli/version.cc.in ${OUTPUT} @ONLY)
