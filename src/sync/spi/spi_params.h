/*
 * spi_params.h
 *		Derives the SQL type of each query parameter from its C type.
 */
#ifndef MCDC_SPI_PARAMS_H
#define MCDC_SPI_PARAMS_H

#include "catalog/pg_type.h"
#include "datatype/timestamp.h"
#include "utils/jsonb.h"

#include "document/document.h"

#define MCDC_SPI_MAX_PARAMS 16

typedef struct McdcSpiParam
{
	Oid type;
	Datum value;
	bool is_null;
	const void *bytes; /* if set, "value" is still to be built from these bytes */
	size_t byte_count;
} McdcSpiParam;

/* Returns a parameter of the pass-by-reference "type", which is NULL if "value" is. */
static inline McdcSpiParam
mcdc_spi_pointer_param(Oid type, const void *value)
{
	return (McdcSpiParam) {type, PointerGetDatum(value), value == NULL};
}

/* Returns "value" as a timestamptz parameter.  A bare TimestampTz would be a bigint. */
static inline McdcSpiParam
mcdc_spi_timestamptz_param(TimestampTz value)
{
	return (McdcSpiParam) {TIMESTAMPTZOID, Int64GetDatum(value), false};
}

/* Converts "value" to a McdcSpiParam.  A uint64 is passed as the bits of a bigint. */
/* clang-format off */
#define MCDC_SPI_PARAM(value) \
	_Generic((value), \
		bool: mcdc_spi_bool_param, \
		int32: mcdc_spi_int32_param, \
		int64: mcdc_spi_int64_param, \
		uint64: mcdc_spi_int64_param, \
		Oid: mcdc_spi_oid_param, \
		char *: mcdc_spi_text_param, \
		const char *: mcdc_spi_text_param, \
		const bytea *: mcdc_spi_bytea_param, \
		McdcDoc: mcdc_spi_document_param, \
		Jsonb *: mcdc_spi_jsonb_param, \
		McdcSpiParam: mcdc_spi_explicit_param)(value)
/* clang-format on */

static inline McdcSpiParam
mcdc_spi_bool_param(bool value)
{
	return (McdcSpiParam) {BOOLOID, BoolGetDatum(value), false};
}

static inline McdcSpiParam
mcdc_spi_int32_param(int32 value)
{
	return (McdcSpiParam) {INT4OID, Int32GetDatum(value), false};
}

static inline McdcSpiParam
mcdc_spi_int64_param(int64 value)
{
	return (McdcSpiParam) {INT8OID, Int64GetDatum(value), false};
}

static inline McdcSpiParam
mcdc_spi_oid_param(Oid value)
{
	return (McdcSpiParam) {OIDOID, ObjectIdGetDatum(value), !OidIsValid(value)};
}

static inline McdcSpiParam
mcdc_spi_text_param(const char *value)
{
	return (McdcSpiParam) {TEXTOID, 0, value == NULL, value, value ? strlen(value) : 0};
}

static inline McdcSpiParam
mcdc_spi_bytea_param(const bytea *value)
{
	return mcdc_spi_pointer_param(BYTEAOID, value);
}

static inline McdcSpiParam
mcdc_spi_document_param(McdcDoc value)
{
	return (McdcSpiParam) {BYTEAOID, 0, value == NULL, value,
						   value ? mcdc_doc_size(value) : 0};
}

static inline McdcSpiParam
mcdc_spi_jsonb_param(const Jsonb *value)
{
	return mcdc_spi_pointer_param(JSONBOID, value);
}

static inline McdcSpiParam
mcdc_spi_explicit_param(McdcSpiParam value)
{
	return value;
}

/* Expands to an array with a McdcSpiParam for each argument, and a terminator. */
#define MCDC_SPI_PARAMS(...)                                                           \
	((const McdcSpiParam[]) {__VA_OPT__(MCDC_SPI_MAP_1(__VA_ARGS__)){InvalidOid}})

/* The preprocessor has no recursion, so there is one macro for each position. */
/* clang-format off */
#define MCDC_SPI_MAP_1(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_2(__VA_ARGS__))
#define MCDC_SPI_MAP_2(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_3(__VA_ARGS__))
#define MCDC_SPI_MAP_3(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_4(__VA_ARGS__))
#define MCDC_SPI_MAP_4(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_5(__VA_ARGS__))
#define MCDC_SPI_MAP_5(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_6(__VA_ARGS__))
#define MCDC_SPI_MAP_6(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_7(__VA_ARGS__))
#define MCDC_SPI_MAP_7(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_8(__VA_ARGS__))
#define MCDC_SPI_MAP_8(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_9(__VA_ARGS__))
#define MCDC_SPI_MAP_9(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_10(__VA_ARGS__))
#define MCDC_SPI_MAP_10(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_11(__VA_ARGS__))
#define MCDC_SPI_MAP_11(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_12(__VA_ARGS__))
#define MCDC_SPI_MAP_12(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_13(__VA_ARGS__))
#define MCDC_SPI_MAP_13(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_14(__VA_ARGS__))
#define MCDC_SPI_MAP_14(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_15(__VA_ARGS__))
#define MCDC_SPI_MAP_15(x, ...) MCDC_SPI_PARAM(x), __VA_OPT__(MCDC_SPI_MAP_16(__VA_ARGS__))
#define MCDC_SPI_MAP_16(x) MCDC_SPI_PARAM(x),
/* clang-format on */

#endif /* MCDC_SPI_PARAMS_H */
