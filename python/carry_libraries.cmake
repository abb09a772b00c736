# Copies `library` into the package with every library it needs that a bare Linux lacks. Each is one
# file under its soname, since a wheel cannot hold links.

file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${library} RESOLVED_DEPENDENCIES_VAR needed
     PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")
foreach(path IN LISTS library needed)
  cmake_path(GET path FILENAME soname)
  file(REAL_PATH ${path} file)
  file(INSTALL ${file} DESTINATION ${CMAKE_INSTALL_PREFIX}/quire/lib RENAME ${soname})
endforeach()
