/* Reading a user's text file. */
#ifndef WH_CLI_TEXT_FILE_H
#define WH_CLI_TEXT_FILE_H

#include "writehead/base.h"

/* Reads a file, or stdin for "-", without its byte order mark and with every line ending as "\n".
 * The caller frees *text, even after a failure. */
wh_status text_file_read(const char *path, char **text);

#endif
