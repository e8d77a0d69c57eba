/*
 * handler.h
 *		Initialization of the foreign data wrapper.
 */
#ifndef MCDC_HANDLER_H
#define MCDC_HANDLER_H

/* Defines the wrapper's GUCs, registers its node types and installs its hooks. */
extern void mcdc_init_fdw(void);

#endif /* MCDC_HANDLER_H */
