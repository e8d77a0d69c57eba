/*
 * function_args.h
 *		Reads the arguments of SQL functions that are not strict.
 *
 * A strict function would return NULL for a null argument, as if it had succeeded.
 */
#ifndef MCDC_FUNCTION_ARGS_H
#define MCDC_FUNCTION_ARGS_H

#include "fmgr.h"
#include "utils/builtins.h"

/* Returns argument "index".  If it is null, raises an error that calls it "name". */
static inline Datum
mcdc_get_required_arg(FunctionCallInfo fcinfo, int index, const char *name)
{
	if (PG_ARGISNULL(index))
		ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
				errmsg("argument \"%s\" must not be null", name));
	return PG_GETARG_DATUM(index);
}

/* Like mcdc_get_required_arg(), but returns a text argument as a C string. */
static inline char *
mcdc_get_required_text_arg(FunctionCallInfo fcinfo, int index, const char *name)
{
	return TextDatumGetCString(mcdc_get_required_arg(fcinfo, index, name));
}

/* Returns the text argument "index" as a C string, or NULL if it is null. */
static inline char *
mcdc_get_optional_text_arg(FunctionCallInfo fcinfo, int index)
{
	return PG_ARGISNULL(index) ? NULL : TextDatumGetCString(PG_GETARG_DATUM(index));
}

#endif /* MCDC_FUNCTION_ARGS_H */
