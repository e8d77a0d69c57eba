/*
 * large_document.c
 *		Configures malloc() for large documents.
 */
#include "postgres.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "base/large_document.h"

/* Typical replies are smaller, so their memory is still reused. */
#define LARGE_BLOCK_BYTES (9 * 1024 * 1024)

/*
 * By default, glibc raises its mmap threshold to the size of each freed block.  The
 * arena of every thread would then retain several copies of a large document.
 */
void
mcdc_set_malloc_thresholds(void)
{
#ifdef __GLIBC__
	(void) mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK_BYTES);
	(void) mallopt(M_TRIM_THRESHOLD, 3 * LARGE_BLOCK_BYTES);
#endif
}
