/*
 * version.h
 *		Compares the version of the library with that of the extension's catalog.
 */
#ifndef MCDC_VERSION_H
#define MCDC_VERSION_H

/* Defines the read-only setting mongo_cdc.library_version. */
extern void mcdc_init_version(void);

/*
 * Raises an error if the current database has another version of the extension than
 * the library.  A database without the extension passes.
 */
extern void mcdc_check_catalog_version(void);

#endif /* MCDC_VERSION_H */
