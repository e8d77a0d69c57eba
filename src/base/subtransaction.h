/*
 * subtransaction.h
 *		Runs a function in a subtransaction, and catches its error.
 */
#ifndef MCDC_SUBTRANSACTION_H
#define MCDC_SUBTRANSACTION_H

/*
 * Calls "function" with "arg" in a subtransaction.  Returns NULL if it succeeds;
 * otherwise rolls the subtransaction back and returns the error.  The function runs,
 * and the error is allocated, in the current memory context.
 */
extern ErrorData *mcdc_run_in_subtransaction(void (*function)(void *arg), void *arg);

#endif /* MCDC_SUBTRANSACTION_H */
