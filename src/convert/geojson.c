/*
 * geojson.c
 *		Converts between GeoJSON and EWKB.
 *
 * An EWKB geometry is a byte order mark, a type word with flags, an optional SRID, and
 * its contents.  The parts of a multi-geometry or a collection are geometries too.
 */
#include "postgres.h"

#include <math.h>

#include "libpq/pqformat.h"
#include "port/pg_bswap.h"

#include "base/compat.h"
#include "convert/geojson.h"
#include "document/number.h"
#include "document/raw_bson.h"

#define WGS84_SRID 4326

#define EWKB_BIG_ENDIAN 0
#define EWKB_HAS_Z 0x80000000U
#define EWKB_HAS_M 0x40000000U
#define EWKB_HAS_SRID 0x20000000U

/* The type numbers of EWKB. */
typedef enum GeometryType
{
	GEOMETRY_POINT = 1,
	GEOMETRY_LINE_STRING,
	GEOMETRY_POLYGON,
	GEOMETRY_MULTI_POINT,
	GEOMETRY_MULTI_LINE_STRING,
	GEOMETRY_MULTI_POLYGON,
	GEOMETRY_COLLECTION
} GeometryType;

static const char *const type_names[] = {
	NULL,		  "Point",			 "LineString",	 "Polygon",
	"MultiPoint", "MultiLineString", "MultiPolygon", "GeometryCollection"};

static const char invalid_position_detail[] =
	"The positions of a GeoJSON geometry must all have two or all have three finite numbers.";

typedef struct EwkbWriter
{
	StringInfo out;
	int dimension_count;
	bool is_geodetic;
	bool is_lossy;
	const char *error_detail;
} EwkbWriter;

static const char *
get_contents_member_name(GeometryType type)
{
	return type == GEOMETRY_COLLECTION ? "geometries" : "coordinates";
}

/* Returns the type of the parts of the multi-geometry "type". */
static GeometryType
get_part_type(GeometryType type)
{
	return type - GEOMETRY_MULTI_POINT + GEOMETRY_POINT;
}

/* Records "error_detail" in "writer", and returns false. */
static bool
record_error(EwkbWriter *writer, const char *error_detail)
{
	writer->error_detail = error_detail;
	return false;
}

static bool
write_position(EwkbWriter *writer, const bson_value_t *position)
{
	McdcBsonIter iter;
	McdcField field;

	if (position->value_type != BSON_TYPE_ARRAY ||
		mcdc_count_fields(position->value.v_doc.data) != writer->dimension_count)
		return record_error(writer, invalid_position_detail);
	iter = mcdc_iterate_fields(position->value.v_doc.data);
	for (int axis = 0; mcdc_next_field(&iter, &field); axis++)
	{
		McdcNumber number;
		double coordinate;

		if (field.value.value_type == BSON_TYPE_DOUBLE)
			coordinate = field.value.value.v_double;
		else if (!mcdc_number_from_value(&field.value, &number))
			return record_error(writer, invalid_position_detail);
		else if (!mcdc_number_to_double(&number, &coordinate))
			return record_error(writer, "A coordinate would be rounded.");
		if (!isfinite(coordinate))
			return record_error(writer, invalid_position_detail);

		/* The input function of geography would move such a position into range. */
		if (writer->is_geodetic && axis < 2 &&
			fabs(coordinate) > (axis == 0 ? 180 : 90))
			return record_error(writer, "A longitude or latitude is out of range.");
		pq_sendfloat8(writer->out, coordinate);
	}
	return true;
}

/* Writes the length of "array", and starts *iter on it.  Returns false on an error. */
static bool
begin_list(EwkbWriter *writer, const bson_value_t *array, McdcBsonIter *iter)
{
	if (array->value_type != BSON_TYPE_ARRAY)
		return record_error(writer, "The GeoJSON geometry lacks a required array.");
	*iter = mcdc_iterate_fields(array->value.v_doc.data);
	pq_sendint32(writer->out, mcdc_count_fields(array->value.v_doc.data));
	return true;
}

static bool
write_line(EwkbWriter *writer, const bson_value_t *positions, bool is_ring)
{
	StringInfo out = writer->out;
	int position_size = writer->dimension_count * (int) sizeof(double);
	int start = out->len + (int) sizeof(uint32);
	int count = 0;
	McdcBsonIter iter;
	McdcField field;

	if (!begin_list(writer, positions, &iter))
		return false;
	for (; mcdc_next_field(&iter, &field); count++)
		if (!write_position(writer, &field.value))
			return false;
	if (is_ring &&
		(count < 4 || memcmp(out->data + start, out->data + out->len - position_size,
							 position_size) != 0))
		return record_error(
			writer,
			"A ring of a polygon must be closed and have at least four positions.");
	return count != 1 ||
		   record_error(writer, "A line must have at least two positions.");
}

/* "srid" is 0 for a part of another geometry. */
static void
write_header(const EwkbWriter *writer, GeometryType type, int32 srid)
{
	pq_sendbyte(writer->out, EWKB_BIG_ENDIAN);
	pq_sendint32(writer->out, type | (writer->dimension_count == 3 ? EWKB_HAS_Z : 0) |
								  (srid != 0 ? EWKB_HAS_SRID : 0));
	if (srid != 0)
		pq_sendint32(writer->out, srid);
}

static bool write_geometry(EwkbWriter *writer, const bson_value_t *geometry,
						   int32 srid);

/* Writes a geometry of "type", whose coordinates or parts are "contents". */
static bool
write_contents(EwkbWriter *writer, GeometryType type, const bson_value_t *contents,
			   int32 srid)
{
	bool is_valid;
	McdcBsonIter iter;
	McdcField field;

	write_header(writer, type, srid);
	if (type == GEOMETRY_POINT && contents->value_type == BSON_TYPE_ARRAY &&
		contents->value.v_doc.data_len == sizeof(mcdc_empty_doc))
	{
		/* This is how EWKB represents an empty point. */
		for (int axis = 0; axis < writer->dimension_count; axis++)
			pq_sendfloat8(writer->out, NAN);
		return true;
	}
	if (type == GEOMETRY_POINT)
		return write_position(writer, contents);
	if (type == GEOMETRY_LINE_STRING)
		return write_line(writer, contents, false);

	is_valid = begin_list(writer, contents, &iter);
	while (is_valid && mcdc_next_field(&iter, &field))
	{
		if (type == GEOMETRY_POLYGON)
			is_valid = write_line(writer, &field.value, true);
		else if (type == GEOMETRY_COLLECTION)
			is_valid = write_geometry(writer, &field.value, 0);
		else
			is_valid = write_contents(writer, get_part_type(type), &field.value, 0);
	}
	return is_valid;
}

static bool
write_geometry(EwkbWriter *writer, const bson_value_t *geometry, int32 srid)
{
	McdcDoc doc =
		geometry->value_type == BSON_TYPE_DOCUMENT ? geometry->value.v_doc.data : NULL;
	const char *name = mcdc_doc_get_string(doc, "type");
	bson_value_t contents;

	check_stack_depth();
	for (GeometryType type = GEOMETRY_POINT; name && type <= GEOMETRY_COLLECTION;
		 type++)
	{
		if (strcmp(name, type_names[type]) != 0 ||
			!mcdc_find_field(doc, get_contents_member_name(type), &contents))
			continue;
		writer->is_lossy |= mcdc_count_fields(doc) > 2;
		return write_contents(writer, type, &contents, srid);
	}
	return record_error(writer, "The subdocument is not a GeoJSON geometry.");
}

/* Returns the SRID of the GeoJSON geometry "doc", or 0 if its "crs" is unknown. */
static int32
get_srid(McdcDoc doc)
{
	const char *name = mcdc_doc_get_string(doc, "crs.properties.name");
	const char *code = name ? strrchr(name, ':') : NULL;
	bson_value_t crs;

	if (!mcdc_find_field(doc, "crs", &crs) || crs.value_type == BSON_TYPE_NULL ||
		(code != NULL && strcmp(code, ":CRS84") == 0))
		return WGS84_SRID;
	if (code == NULL || strstr(name, "EPSG:") == NULL ||
		strlen(code) > strlen(":999999") ||
		code[1 + strspn(code + 1, "0123456789")] != '\0')
		return 0;
	return (int32) strtol(code + 1, NULL, 10);
}

const char *
mcdc_geojson_to_ewkb(McdcDoc doc, bool is_geodetic, StringInfo ewkb, bool *is_lossy)
{
	bson_value_t geometry = mcdc_make_doc_value(doc);
	EwkbWriter writer = {.out = ewkb, .dimension_count = 2, .is_geodetic = is_geodetic};
	int32 srid = get_srid(doc);
	int start = ewkb->len;

	if (srid == 0)
		return "The GeoJSON member \"crs\" does not name an EPSG code.";

	/* The header has the number of dimensions, which only the positions reveal. */
	if (!write_geometry(&writer, &geometry, srid) &&
		writer.error_detail == invalid_position_detail)
	{
		ewkb->len = start;
		writer.dimension_count = 3;
		writer.error_detail = NULL;
		(void) write_geometry(&writer, &geometry, srid);
	}
	*is_lossy = writer.is_lossy;
	return writer.error_detail;
}

typedef struct EwkbReader
{
	StringInfoData input;
	bool is_big_endian;
	int dimension_count;
} EwkbReader;

[[noreturn]] static void
report_unsupported_geometry(const char *detail, const char *hint)
{
	ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION),
			errmsg("cannot write the geometry as GeoJSON"),
			errdetail_internal("%s", detail), errhint("%s", hint));
}

static uint32
read_uint32(EwkbReader *reader)
{
	uint32 word = pq_getmsgint(&reader->input, sizeof(uint32));

	return reader->is_big_endian ? word : pg_bswap32(word);
}

static double
read_double(EwkbReader *reader)
{
	uint64 word = pq_getmsgint64(&reader->input);
	double result;

	if (!reader->is_big_endian)
		word = pg_bswap64(word);
	memcpy(&result, &word, sizeof(result));
	return result;
}

static GeometryType
read_header(EwkbReader *reader)
{
	uint32 word;
	uint32 type;
	uint32 srid;

	reader->is_big_endian = pq_getmsgbyte(&reader->input) == EWKB_BIG_ENDIAN;
	word = read_uint32(reader);
	reader->dimension_count = word & EWKB_HAS_Z ? 3 : 2;
	type = word & ~(EWKB_HAS_Z | EWKB_HAS_M | EWKB_HAS_SRID);
	srid = word & EWKB_HAS_SRID ? read_uint32(reader) : 0;

	if (srid != 0 && srid != WGS84_SRID)
		report_unsupported_geometry(
			psprintf("The geometry has SRID %u, but GeoJSON has WGS 84 coordinates.",
					 srid),
			"Convert it with ST_Transform(geometry, 4326).");
	if (word & EWKB_HAS_M)
		report_unsupported_geometry("GeoJSON has no M coordinate.",
									"Remove it with ST_Force2D() or ST_Force3DZ().");
	if (type < GEOMETRY_POINT || type > GEOMETRY_COLLECTION)
		report_unsupported_geometry("GeoJSON has no curves, triangles or surfaces.",
									"Convert it with ST_ForceSFS().");
	return type;
}

/* Appends a position to "out" as the array "name". */
static void
read_position(EwkbReader *reader, StringInfo out, const char *name, bool may_be_empty)
{
	int nan_count = 0;
	int start;

	mcdc_append_field_header(out, BSON_TYPE_ARRAY, name);
	start = mcdc_begin_doc(out);
	for (int axis = 0; axis < reader->dimension_count; axis++)
	{
		bson_value_t coordinate = mcdc_make_double_value(read_double(reader));

		if (may_be_empty && nan_count == axis && isnan(coordinate.value.v_double))
			nan_count++;
		else if (nan_count == 0 && isfinite(coordinate.value.v_double))
			mcdc_append_field(out, mcdc_format_array_key(axis), &coordinate);
		else
			report_unsupported_geometry("A coordinate is not finite.",
										"Correct the value.");
	}
	mcdc_end_doc(out, start);
}

static void read_geometry_members(EwkbReader *reader, StringInfo out);

/*
 * Appends the coordinates or the parts of a geometry of "type" to "out" as the array
 * "name".  A ring of a polygon has the same form as a line.
 */
static void
read_contents(EwkbReader *reader, GeometryType type, StringInfo out, const char *name)
{
	uint32 count;
	int start;

	if (type == GEOMETRY_POINT)
	{
		read_position(reader, out, name, true);
		return;
	}
	count = read_uint32(reader);
	mcdc_append_field_header(out, BSON_TYPE_ARRAY, name);
	start = mcdc_begin_doc(out);
	for (uint32 i = 0; i < count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		if (type == GEOMETRY_LINE_STRING)
			read_position(reader, out, mcdc_format_array_key(i), false);
		else if (type == GEOMETRY_COLLECTION)
		{
			int part_start;

			mcdc_append_field_header(out, BSON_TYPE_DOCUMENT, mcdc_format_array_key(i));
			part_start = mcdc_begin_doc(out);
			read_geometry_members(reader, out);
			mcdc_end_doc(out, part_start);
		}
		else
		{
			GeometryType part_type =
				type == GEOMETRY_POLYGON ? GEOMETRY_LINE_STRING : read_header(reader);

			read_contents(reader, part_type, out, mcdc_format_array_key(i));
		}
	}
	mcdc_end_doc(out, start);
}

static void
read_geometry_members(EwkbReader *reader, StringInfo out)
{
	GeometryType type = read_header(reader);
	bson_value_t name = mcdc_make_cstring_value(type_names[type]);

	check_stack_depth();
	mcdc_append_field(out, "type", &name);
	read_contents(reader, type, out, get_contents_member_name(type));
}

/* Returns true if the member "name" depends on the geometry. */
static bool
is_geometry_member(const char *name)
{
	static const char *const names[] = {"type", "coordinates", "geometries", "bbox",
										"crs"};

	for (int i = 0; i < lengthof(names); i++)
		if (strcmp(name, names[i]) == 0)
			return true;
	return false;
}

McdcDoc
mcdc_ewkb_to_geojson(const bytea *ewkb, McdcDoc old)
{
	EwkbReader reader = {.input = {.data = (char *) VARDATA_ANY(ewkb),
								   .len = (int) VARSIZE_ANY_EXHDR(ewkb)}};
	McdcBsonIter iter = mcdc_iterate_fields(old ? old : mcdc_empty_doc);
	StringInfoData out = mcdc_open_doc();
	McdcField field;

	read_geometry_members(&reader, &out);
	while (mcdc_next_field(&iter, &field))
		if (!is_geometry_member(field.name))
			mcdc_append_field(&out, field.name, &field.value);
	return mcdc_close_doc(&out);
}
