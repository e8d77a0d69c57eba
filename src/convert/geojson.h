/*
 * geojson.h
 *		Converts between GeoJSON geometries in BSON and PostGIS's Extended Well-Known
 *		Binary (EWKB).
 *
 * PostGIS's own GeoJSON functions are not used, because they print coordinates with
 * limited precision and differ between geometry and geography.
 */
#ifndef MCDC_GEOJSON_H
#define MCDC_GEOJSON_H

#include "lib/stringinfo.h"

#include "document/document.h"

/*
 * Appends the GeoJSON geometry "doc" to "ewkb".  Its SRID is 4326, unless "doc" has a
 * "crs" member.  With "is_geodetic", the coordinates must be valid longitudes and
 * latitudes.  Sets *is_lossy if "doc" has members that EWKB cannot represent.  Returns
 * NULL on success, else an error detail.
 */
extern const char *mcdc_geojson_to_ewkb(McdcDoc doc, bool is_geodetic, StringInfo ewkb,
										bool *is_lossy);

/*
 * Returns "ewkb" as a GeoJSON geometry, with the application-defined members of "old"
 * unless that is NULL.  Raises an error if GeoJSON cannot represent the geometry.
 */
extern McdcDoc mcdc_ewkb_to_geojson(const bytea *ewkb, McdcDoc old);

#endif /* MCDC_GEOJSON_H */
