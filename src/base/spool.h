/*
 * spool.h
 *		An append-only byte buffer that spills to a temporary file.
 */
#ifndef MCDC_SPOOL_H
#define MCDC_SPOOL_H

typedef struct McdcSpool McdcSpool;

/*
 * Returns an empty spool in the current memory context.  Resetting that context
 * deletes the temporary file.
 */
extern McdcSpool *mcdc_spool_create(void);

/*
 * Returns a spool for the permanent file "path", which is closed when the current
 * memory context is reset.  With "create", the file must not exist.  Otherwise the
 * result is NULL if it does not.
 */
extern McdcSpool *mcdc_spool_open(const char *path, bool create);

/* Flushes "spool", which is from mcdc_spool_open(), to disk. */
extern void mcdc_spool_sync(McdcSpool *spool);

/* Returns the number of bytes in "spool". */
extern int64 mcdc_spool_size(const McdcSpool *spool);

/* Appends "size" bytes from "bytes" to "spool". */
extern void mcdc_spool_append(McdcSpool *spool, const void *bytes, int size);

/* Truncates "spool" to "size" bytes.  Safe to call during transaction abort.  */
extern void mcdc_spool_truncate(McdcSpool *spool, int64 size);

/*
 * Returns "size" bytes of "spool" at *offset, and advances *offset past them.  The
 * range must lie within the bytes of one mcdc_spool_append() call.  The result is
 * unaligned and valid until the next operation on "spool".
 */
extern const void *mcdc_spool_read(McdcSpool *spool, int64 *offset, int size);

/* Frees the memory that the last read of "spool" has used, and invalidates its result.
 */
extern void mcdc_spool_free_read_buffer(McdcSpool *spool);

#endif /* MCDC_SPOOL_H */
