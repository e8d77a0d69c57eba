"""Binary vectors as real[] and pgvector's vector, and GeoJSON as the types of PostGIS."""

import pytest
from bson import Binary, encode
from bson.binary import BinaryVectorDtype

from support import raises
from support.inbound import assert_tables_equal, start_sync, wait_for_sync

EXTRA = "_extra jsonb OPTIONS (metadata 'extra')"
RING = [[0.0, 0.0], [4.0, 0.0], [4.0, 4.0], [0.0, 0.0]]
POINT = {"type": "Point", "coordinates": [0.1 + 0.2, 59.123456789012345]}
GEOMETRIES = [
    POINT,
    {"type": "Point", "coordinates": [1.0, 2.0, 3.0]},
    {"type": "Point", "coordinates": []},
    {"type": "LineString", "coordinates": RING[:2]},
    {"type": "Polygon", "coordinates": [RING, [[2.0, 1.0], [3.0, 1.0], [3.0, 2.0], [2.0, 1.0]]]},
    {"type": "MultiPoint", "coordinates": RING[:3]},
    {"type": "MultiLineString", "coordinates": [RING[:2], RING[1:]]},
    {"type": "MultiPolygon", "coordinates": [[RING]]},
    {
        "type": "GeometryCollection",
        "geometries": [POINT, {"type": "Polygon", "coordinates": [RING]}],
    },
]


def make_float_vector(*elements):
    return Binary.from_vector(list(elements), BinaryVectorDtype.FLOAT32)


@pytest.fixture
def postgis(pg):
    if not pg.fetch_column("SELECT name FROM pg_available_extensions WHERE name = 'postgis'"):
        pytest.skip("PostGIS is not installed; see tools/install-packages")
    pg.execute_sql("CREATE EXTENSION postgis")


@pytest.fixture
def pgvector(pg, installation):
    if not pg.fetch_column("SELECT name FROM pg_available_extensions WHERE name = 'vector'"):
        if not installation.is_conda:
            pytest.skip("pgvector is not installed; POSTGRESQL_VERSION=18 fetches it")
        installation.install_pgvector()
    pg.execute_sql("CREATE EXTENSION vector")


def test_binary_vectors_round_trip_as_real_arrays(pg, mongo):
    vectors = [
        make_float_vector(0.1, -2.0),
        make_float_vector(),
        Binary.from_vector([-128, 127], BinaryVectorDtype.INT8),
        Binary.from_vector([0b10100000], BinaryVectorDtype.PACKED_BIT, padding=5),
    ]
    malformed = [b"", b"\x27\x00abc", b"\x03\x01a", b"\x10\x08a", b"\x10\x01", b"\x55\x00"]
    if mongo.client.server_info()["versionArray"] < [8]:
        vectors += [Binary(data, 9) for data in malformed]
    mongo.items.insert_many({"_id": i, "v": vector} for i, vector in enumerate(vectors))
    pg.create_foreign_table("items", f"_id integer, v real[] OPTIONS (bson_type 'vector'), {EXTRA}")
    rows = pg.execute_sql("SELECT v::text, _extra IS NOT NULL FROM items ORDER BY _id")
    assert rows[:4] == [("{0.1,-2}", False), ("{}", False), ("{-128,127}", True), ("{1,0,1}", True)]
    assert set(rows[4:]) <= {(None, True)}
    for condition in "-2::real = ANY (v)", "v @> '{-2}'", "v && '{-2}'", "v[2] = -2":
        assert pg.fetch_column(f"SELECT _id FROM items WHERE {condition}") == [0], condition

    pg.execute_sql("""
        INSERT INTO items SELECT 100, v FROM items WHERE _id = 0;
        UPDATE items SET v = v || 1::real WHERE _id IN (2, 3)""")
    assert mongo.items.find_one(100)["v"] == vectors[0]
    assert mongo.items.find_one(2)["v"] == Binary.from_vector(
        [-128, 127, 1], BinaryVectorDtype.INT8
    )
    assert mongo.items.find_one(3)["v"] == Binary(b"\x10\x04\xb0", 9)
    pg.execute_sql("UPDATE items SET v = '{0.5}' WHERE _id = 2")
    assert mongo.items.find_one(2)["v"] == make_float_vector(0.5)
    for array in "{1,NULL}", "{{1},{2}}":
        with raises("data_exception", "as BSON vector"):
            pg.execute_sql("INSERT INTO items VALUES (101, %s)", array)


def test_pgvector_round_trip(pg, mongo, pgvector):
    values = [make_float_vector(0.1, -2.0), [0.5, 1], make_float_vector(1.0)]
    values += [make_float_vector(1.0, float("nan")), [1, 2, 3]]
    mongo.items.insert_many({"_id": i, "v": value} for i, value in enumerate(values))
    start_sync(pg, "items", f"_id integer, v vector(2) OPTIONS (bson_type 'vector'), {EXTRA}")
    expected = ["[0.1,-2]", "[0.5,1]", None, None, None]
    assert pg.fetch_column("SELECT v::text FROM copy ORDER BY _id") == expected

    pg.create_foreign_table("arrays", "_id integer, v vector")
    pg.execute_sql("""
        INSERT INTO items SELECT 100, v FROM copy WHERE _id = 0;
        INSERT INTO arrays SELECT 100, v FROM copy WHERE _id = 0;
        UPDATE items SET v = v + '[0.25,1]' WHERE _id = 1""")
    assert mongo.items.find_one(100)["v"] == values[0]
    assert mongo.arrays.find_one(100)["v"] == [0.1, -2.0]
    assert mongo.items.find_one(1)["v"] == [0.75, 2.0]

    # The extra column keeps the doubles that the vector has rounded.
    mongo.doubles.insert_many([{"_id": 1, "v": [0.1, 1]}, {"_id": 2, "v": [0.1234567890123, 1]}])
    pg.create_foreign_table("doubles", f"_id integer, v vector, {EXTRA}")
    assert pg.execute_sql("SELECT v::text, _extra FROM doubles ORDER BY _id") == [
        ("[0.1,1]", None),
        ("[0.12345679,1]", {"v": [0.1234567890123, 1]}),
    ]
    wait_for_sync(pg)
    assert_tables_equal(pg, "items")
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('copy')") == []


def test_geojson_round_trips_exactly(pg, mongo, postgis):
    documents = [{"_id": i, "a": value, "b": value} for i, value in enumerate(GEOMETRIES)]
    mongo.items.insert_many(documents)
    columns = "_id integer, a geometry, b geography"
    start_sync(pg, "items", columns)
    assert set(pg.execute_sql("SELECT ST_SRID(a), ST_SRID(b) FROM copy")) == {(4326, 4326)}
    assert pg.fetch_column("SELECT ST_AsGeoJSON(a, 20)::json FROM copy ORDER BY _id") == GEOMETRIES

    pg.create_foreign_table("written", columns)
    pg.execute_sql("SELECT mongo_cdc.sync_table('copy', 'written', 'outbound')")
    wait_for_sync(pg, "outbound")
    assert list(map(encode, mongo.written.find().sort("_id"))) == list(map(encode, documents))
    mongo.items.update_one({"_id": 0}, {"$set": {"a.coordinates.0": 7, "b.coordinates.1": 8}})
    for name in "copy", "outbound":
        wait_for_sync(pg, name)
        assert pg.execute_sql("SELECT * FROM mongo_cdc.verify(%s)", name) == []
    assert_tables_equal(pg, "items", "written")


def test_invalid_geojson_is_type_mismatch(pg, mongo, postgis):
    invalid = [
        {"type": "Point", "coordinates": [181, 0]},
        {"type": "Point", "coordinates": [1, "2"]},
        {"type": "Point", "coordinates": [1, float("nan")]},
        {"type": "Point", "coordinates": [1, 2], "crs": {"type": "link"}},
        {"type": "LineString", "coordinates": [[1, 2], [1, 2, 3]]},
        {"type": "LineString", "coordinates": [[1, 2]]},
        {"type": "Polygon", "coordinates": [RING[:3] + [[1, 1]]]},
        {"type": "Polygon", "coordinates": 5},
        {"type": "GeometryCollection", "geometries": [5]},
        {"type": "Feature"},
        "not a geometry",
        [1, 2],
    ]
    mongo.items.insert_many({"v": value} for value in invalid)
    pg.create_foreign_table("items", f"v geography, {EXTRA}")
    assert pg.execute_sql("SELECT v, _extra ? 'v' FROM items") == [(None, True)] * len(invalid)

    mongo.points.insert_one({"v": GEOMETRIES[3]})
    pg.create_foreign_table("points", "v geometry(Point, 4326)")
    with raises("data_exception", "cannot read BSON object as geometry.*LineString"):
        pg.execute_sql("TABLE points")


def test_geometry_update_keeps_other_members_and_rejects_what_geojson_lacks(pg, mongo, postgis):
    stored = {"type": "Point", "coordinates": [1, 2], "bbox": [1, 2, 1, 2], "name": "depot"}
    mongo.items.insert_one({"_id": 1, "v": stored})
    pg.create_foreign_table("items", "_id integer, v geometry")
    pg.execute_sql("UPDATE items SET v = ST_Translate(v, 1, 0)")
    for text in "SRID=3857;POINT(1 2)", "POINT M (1 2 3)", "CIRCULARSTRING(0 0, 1 1, 2 0)":
        with raises("data_exception", "cannot write the geometry as GeoJSON"):
            pg.execute_sql("UPDATE items SET v = %s", text)
    assert mongo.items.find_one()["v"] == {"type": "Point", "coordinates": [2, 2], "name": "depot"}
