/*
 * code_owners.h
 *		Checks who owns the code that converts the values of a column.
 *
 * Both functions raise an error, which names "column_name", if an owner could gain the
 * privileges of the current user.
 */
#ifndef MCDC_CODE_OWNERS_H
#define MCDC_CODE_OWNERS_H

#include "nodes/nodes.h"

/* Checks the owner of each domain that the input function of "type" would run. */
extern void mcdc_check_input_owners(const char *column_name, Oid type);

/* Checks the owner of each function and domain in the expression "cast". */
extern void mcdc_check_cast_owners(const char *column_name, Node *cast);

#endif /* MCDC_CODE_OWNERS_H */
