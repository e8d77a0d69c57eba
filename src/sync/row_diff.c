/*
 * row_diff.c
 *		Compares two sets of rows by sorting the digests of their keys together.
 *
 * PostgreSQL and MongoDB order keys differently, so a merge join of the two sides is
 * not possible.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "base/compat.h"
#include "sync/row_diff.h"

#define MAX_SORT_MEMORY_KB 32768

/* A sort tuple is a bytea that holds this struct, followed by the label. */
typedef struct DiffEntry
{
	McdcKeyDigest key;
	uint64 side;
	uint64 row_hash;
} DiffEntry;

struct McdcRowDiff
{
	Tuplesortstate *sort;
	StringInfoData buffer;
	bool ignore_extra_rows;
};

struct McdcRowHasher
{
	int column_count;
	FmgrInfo *output_functions;
};

McdcKeyDigest
mcdc_compute_key_digest(const McdcColumn *const *columns, int column_count,
						const Datum *key)
{
	McdcKeyDigest digest = MCDC_INITIAL_KEY_DIGEST;

	/* Hash the bytes, because the hash function of bigint folds it to 32 bits. */
	for (int i = 0; i < column_count; i++)
	{
		const TypeCacheEntry *type = lookup_type_cache(columns[i]->type, 0);
		const void *bytes =
			type->typbyval ? (const void *) &key[i] : DatumGetPointer(key[i]);
		int size = type->typbyval ? (int) sizeof(Datum) : type->typlen;

		if (type->typlen == -1)
		{
			struct varlena *value = PG_DETOAST_DATUM_PACKED(key[i]);

			bytes = VARDATA_ANY(value);
			size = (int) VARSIZE_ANY_EXHDR(value);
		}
		digest = mcdc_extend_key_digest(digest, bytes, size);
	}
	return digest;
}

McdcRowDiff *
mcdc_row_diff_create(void)
{
	McdcRowDiff *diff = palloc0(sizeof(McdcRowDiff));

	diff->sort = tuplesort_begin_datum(
		BYTEAOID, lookup_type_cache(BYTEAOID, TYPECACHE_LT_OPR)->lt_opr, InvalidOid,
		false, Min(maintenance_work_mem, MAX_SORT_MEMORY_KB), NULL, TUPLESORT_NONE);
	initStringInfo(&diff->buffer);
	return diff;
}

void
mcdc_row_diff_end(McdcRowDiff *diff)
{
	tuplesort_end(diff->sort);
}

void
mcdc_row_diff_ignore_extra_rows(McdcRowDiff *diff)
{
	diff->ignore_extra_rows = true;
}

void
mcdc_row_diff_add(McdcRowDiff *diff, McdcDiffSide side, McdcKeyDigest key,
				  uint64 row_hash, const void *label, int label_size)
{
	StringInfo buffer = &diff->buffer;
	DiffEntry entry = {key, side, row_hash};

	Assert(side <= MCDC_SIDE_TARGET);
	buffer->len = VARHDRSZ;
	appendBinaryStringInfo(buffer, (const char *) &entry, sizeof(entry));
	if (label_size > 0)
		appendBinaryStringInfo(buffer, label, label_size);
	SET_VARSIZE(buffer->data, buffer->len);
	tuplesort_putdatum(diff->sort, PointerGetDatum(buffer->data), false);
}

/* Totals of the entries read so far for one key, indexed by McdcDiffSide. */
typedef struct KeyGroup
{
	McdcKeyDigest key;
	int64 row_counts[MCDC_SIDE_TARGET + 1];
	uint64 hash_sums[MCDC_SIDE_TARGET + 1]; /* duplicate keys come in any order */
} KeyGroup;

static bool
has_extra_rows(const McdcRowDiff *diff, const KeyGroup *group)
{
	return !diff->ignore_extra_rows &&
		   group->row_counts[MCDC_SIDE_TARGET] > group->row_counts[MCDC_SIDE_SOURCE];
}

void
mcdc_row_diff_report(McdcRowDiff *diff,
					 void (*report)(McdcRowDifference difference, const char *label,
									int label_size, void *arg),
					 void *arg)
{
	StringInfo label = &diff->buffer;
	KeyGroup group = {0};

	tuplesort_performsort(diff->sort);
	for (;;)
	{
		Datum datum;
		bool isnull;
		bool has_entry =
			tuplesort_getdatum(diff->sort, true, true, &datum, &isnull, NULL);
		DiffEntry entry = {0};

		CHECK_FOR_INTERRUPTS();
		if (has_entry)
			memcpy(&entry, VARDATA(DatumGetPointer(datum)), sizeof(entry));
		if (!has_entry || !mcdc_key_digests_equal(entry.key, group.key))
		{
			if (group.row_counts[MCDC_SIDE_IN_FLIGHT] == 0 &&
				group.row_counts[MCDC_SIDE_SOURCE] > 0 &&
				!has_extra_rows(diff, &group) &&
				(group.row_counts[MCDC_SIDE_SOURCE] !=
					 group.row_counts[MCDC_SIDE_TARGET] ||
				 group.hash_sums[MCDC_SIDE_SOURCE] !=
					 group.hash_sums[MCDC_SIDE_TARGET]))
				report(group.row_counts[MCDC_SIDE_TARGET] ? MCDC_ROW_DIFFERENT :
															MCDC_ROW_MISSING,
					   label->data, label->len, arg);
			group = (KeyGroup){.key = entry.key};
		}
		if (!has_entry)
			break;

		group.row_counts[entry.side]++;
		group.hash_sums[entry.side] += entry.row_hash;
		resetStringInfo(label);
		appendBinaryStringInfo(
			label, VARDATA(DatumGetPointer(datum)) + sizeof(entry),
			(int) (VARSIZE(DatumGetPointer(datum)) - VARHDRSZ - sizeof(entry)));
		pfree(DatumGetPointer(datum));
		if (group.row_counts[MCDC_SIDE_IN_FLIGHT] == 0 && has_extra_rows(diff, &group))
			report(MCDC_ROW_EXTRA, label->data, label->len, arg);
	}
}

McdcRowHasher *
mcdc_row_hasher_create(const McdcColumn *const *columns, int column_count)
{
	McdcRowHasher *hasher = palloc(sizeof(McdcRowHasher));

	*hasher = (McdcRowHasher){column_count, palloc(column_count * sizeof(FmgrInfo))};
	for (int i = 0; i < column_count; i++)
	{
		Oid output;
		bool is_varlena;

		getTypeOutputInfo(columns[i]->type, &output, &is_varlena);
		fmgr_info(output, &hasher->output_functions[i]);
	}
	return hasher;
}

/*
 * Hashes the text form of each value, because equal values can have different binary
 * representations, and the hash function of numeric ignores the sign.
 */
uint64
mcdc_hash_row(McdcRowHasher *hasher, const Datum *values, const bool *nulls)
{
	uint64 hash = 0;

	for (int i = 0; i < hasher->column_count; i++)
	{
		const char *text =
			nulls[i] ? "" : OutputFunctionCall(&hasher->output_functions[i], values[i]);

		hash = hash_bytes_extended((const uint8 *) text, (int) strlen(text) + !nulls[i],
								   hash);
	}
	return hash;
}
