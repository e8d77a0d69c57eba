/*
 * validator.h
 *		Option validation that needs the parsers of higher layers.
 */
#ifndef MCDC_VALIDATOR_H
#define MCDC_VALIDATOR_H

#include "base/options.h"

/*
 * Checks the syntax of the "options" that a user specified in "context", and sends
 * notices for those that have no effect.  Does not contact MongoDB.
 */
extern void mcdc_validate_options(const McdcOptions *options,
								  McdcOptionContext context);

#endif /* MCDC_VALIDATOR_H */
