/*
 * large_document.h
 *		The size above which the number of copies of a document matters.
 */
#ifndef MCDC_LARGE_DOCUMENT_H
#define MCDC_LARGE_DOCUMENT_H

/* Above this size, saving a copy takes priority over speed. */
#define MCDC_LARGE_DOCUMENT_BYTES (6 * 1024 * 1024)

/*
 * Makes malloc() return the memory of a large document to the OS when it is freed.
 * This affects the whole process, so a backend calls it only once it has such a
 * document.
 */
extern void mcdc_set_malloc_thresholds(void);

#endif /* MCDC_LARGE_DOCUMENT_H */
