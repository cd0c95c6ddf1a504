/* Random changes to JSON documents. */
#ifndef WH_TESTS_MUTATE_H
#define WH_TESTS_MUTATE_H

#include <jansson.h>

/* Takes its material from a list of documents, which it keeps, and from a file of words. */
void mutate_start(json_t *seeds, const char *words_path);

/* Takes the document over, and returns what has become of it. NULL stands for any seed. */
json_t *mutate(json_t *document, unsigned seed);

#endif
