/*
 * row_values.h
 *		The column values of one row.
 */
#ifndef MCDC_ROW_VALUES_H
#define MCDC_ROW_VALUES_H

/* Both arrays are indexed by attnum - 1. */
typedef struct McdcRowValues
{
	Datum *values;
	bool *nulls;
} McdcRowValues;

/* Returns a row of "column_count" NULLs, allocated in the current memory context. */
static inline McdcRowValues
mcdc_make_null_row(int column_count)
{
	Datum *values = palloc0(column_count * (sizeof(Datum) + sizeof(bool)));

	return (McdcRowValues) {values, memset(values + column_count, true, column_count)};
}

#endif /* MCDC_ROW_VALUES_H */
