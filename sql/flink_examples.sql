-- Typical jobs of Flink's MongoDB connector and catalog, with Flink's option names.
-- Jobs that need pre- and post-images (MongoDB 6.0) are in test/test_flink_options.py.
\i sql/setup.psql
CALL mongo('{"insert": "bikes", "documents": [
    {"_id": {"$oid": "650000000000000000000001"}, "name": "Tourer", "weight": {"$numberDecimal": "13.4"},
     "tags": ["steel", "road"], "price": {"amount": {"$numberDecimal": "1290.00"}, "currency": "EUR"},
     "suppliers": [{"name": "Norra", "address": "Lund"}, {"name": "Velo Sud", "address": "Albi"}]},
    {"_id": {"$oid": "650000000000000000000002"}, "name": "Folder", "weight": {"$numberDecimal": "9.8"},
     "tags": [], "price": {"amount": {"$numberDecimal": "840.50"}, "currency": "GBP"}}]}');
CREATE TYPE price AS (amount numeric, currency text);
CREATE TYPE supplier AS (name text, address text);

-- A source: nested rows, arrays and metadata.
CREATE FOREIGN TABLE bike_source (
    _id text, name text, weight numeric, tags text[], price price, suppliers supplier[],
    db_name text OPTIONS (metadata 'database_name'),
    collection_name text OPTIONS (metadata 'collection_name'),
    op_ts timestamptz(3) OPTIONS (metadata 'op_ts')
) SERVER mongo OPTIONS (connector 'mongodb', database :'db', collection 'bikes',
    "scan.incremental.snapshot.enabled" 'true');
SELECT mongo_cdc.sync_table('bike_source', 'bike_copy');
CALL mongo_cdc.catch_up('bike_copy');
CALL mongo('{"update": "bikes", "updates": [
    {"q": {"name": "Folder"}, "u": {"$push": {"suppliers": {"name": "Hinge & Co"}}}}]}');
CALL mongo_cdc.catch_up('bike_copy');
SELECT name, weight, tags, (price).amount, (suppliers[1]).name AS supplier, db_name,
    collection_name, op_ts > 'epoch' AS from_stream
FROM bike_copy ORDER BY _id;

-- A lookup join, whose second run is served by the cache.
CREATE FOREIGN TABLE bike_lookup (
    _id text, name text, weight numeric, tags text[], price price, suppliers supplier[]
) SERVER mongo OPTIONS (collection 'bikes', "lookup.cache" 'PARTIAL',
    "lookup.partial-cache.expire-after-access" '10min',
    "lookup.partial-cache.expire-after-write" '10min', "lookup.partial-cache.max-rows" '100');
CREATE TABLE rentals (bike text, hours integer);
INSERT INTO rentals VALUES ('650000000000000000000002', 3), ('650000000000000000000009', 5);
CREATE VIEW rented AS SELECT r.hours, b.name FROM rentals r
    LEFT JOIN LATERAL (SELECT name FROM bike_lookup WHERE _id = r.bike OFFSET 0) b ON true;
TABLE rented ORDER BY 1;
TABLE rented ORDER BY 1;
SELECT keys, hits > 0 AS used FROM mongo_cdc.lookup_cache;

-- A sink with a primary key: a second insert of a key is an update.
CREATE FOREIGN TABLE bike_sink (
    _id text, name text, weight numeric, tags text[], price price, suppliers supplier[]
) SERVER mongo OPTIONS (collection 'archive', primary_key '_id');
INSERT INTO bike_sink SELECT _id, name, weight, tags, price, suppliers FROM bike_copy;
INSERT INTO bike_sink SELECT _id, upper(name), weight, tags, price, suppliers FROM bike_copy;
DELETE FROM bike_sink WHERE name = 'FOLDER';
SELECT jsonb_pretty(mongo_cdc.command('mongo', :'db', '{"find": "archive"}') #> '{cursor,firstBatch}');

-- A YAML pipeline: collections selected by a pattern, with schema evolution.
CALL mongo('{"insert": "dock_north", "documents": [{"_id": 1, "slots": 12}]}');
SELECT mongo_cdc.sync_database('mongo', :'db', 'public', :'db' || '.dock_.*', name => 'Dock Source',
    options => '{"type": "mongodb", "schema.inference.strategy": "continuous",
        "scan.max.pre.fetch.records": 50, "scan.startup.mode": "initial", "metadata.list": "ts_ms",
        "scan.flatten.nested-documents.enabled": true}');
CALL mongo_cdc.catch_up('Dock Source');
CALL mongo('{"insert": "dock_north", "documents": [{"_id": 2, "slots": 7.5, "roof": {"solar": true}}]}');
CALL mongo('{"insert": "dock_south", "documents": [{"_id": 1, "slots": 4}]}');
CALL mongo_cdc.catch_up('Dock Source');
SELECT _id, slots, pg_typeof(slots), "roof.solar", _ts_ms > 0 AS from_stream FROM dock_north ORDER BY 1;
SELECT _id, slots FROM dock_south;

-- A DataStream source: change events as JSON, from the latest offset.
SELECT resume_token FROM mongo_cdc.changes('mongo', :'db', 'dock_.*') \gset
CALL mongo('{"insert": "dock_south", "documents": [{"_id": 2, "slots": 9}]}');
CALL mongo('{"delete": "dock_north", "deletes": [{"q": {"_id": 1}, "limit": 1}]}');
SELECT event->>'operationType' AS operation, event#>>'{ns,coll}' AS collection,
    event->'documentKey' AS key, event->'fullDocument' AS document
FROM mongo_cdc.changes('mongo', :'db', 'dock_.*', :'resume_token');

-- A catalog: create, describe, read, join, write and drop.
CALL mongo('{"insert": "riders", "documents": [{"_id": "kim", "age": 31, "home": {"town": "Lund"}}]}');
CREATE SERVER catalog FOREIGN DATA WRAPPER mongo_cdc_fdw OPTIONS (type 'mongodb', uri :'uri',
    "default-database" :'db', "max.fetch.records" '100',
    "scan.flatten-nested-columns.enable" 'true', "scan.primitive-as-string" 'false');
CREATE USER MAPPING FOR CURRENT_USER SERVER catalog;
SELECT column_name, data_type FROM mongo_cdc.describe('catalog', :'db', 'riders');
IMPORT FOREIGN SCHEMA :db LIMIT TO (riders) FROM SERVER catalog INTO public
    OPTIONS (primary_key '_id');
INSERT INTO riders (_id, age, "home.town") VALUES ('kim', 32, 'Lund'), ('lou', 24, 'Albi');
SELECT r.*, trips FROM (VALUES ('kim', 2), ('lou', 1)) t (rider, trips)
    JOIN riders r ON r._id = t.rider ORDER BY 1;
SET client_min_messages = warning;
DROP SERVER catalog CASCADE;

-- CREATE TABLE AS, a statement set and CREATE DATABASE AS.
SELECT mongo_cdc.sync_database('mongo', :'db', 'one_table', 'riders', 'one_table');
BEGIN;
SELECT mongo_cdc.sync_database('mongo', :'db', 'one_set', 'riders', 'one_set');
SELECT mongo_cdc.sync_database('mongo', :'db', 'one_set', 'bikes', 'one_set');
COMMIT;
SELECT mongo_cdc.sync_database('mongo', :'db', 'whole', name => 'whole');
CALL mongo('{"delete": "riders", "deletes": [{"q": {"_id": "lou"}, "limit": 1}]}');
CALL mongo_cdc.catch_up('one_table');
CALL mongo_cdc.catch_up('one_set');
CALL mongo_cdc.catch_up('whole');
SELECT sync, target, state FROM mongo_cdc.targets WHERE sync ~ '^(one|whole)'
ORDER BY sync COLLATE "C", target::text COLLATE "C";
TABLE one_table.riders UNION ALL TABLE one_set.riders UNION ALL TABLE whole.riders;
SELECT count(mongo_cdc.drop_sync(name)) FROM mongo_cdc.syncs;
DROP SCHEMA one_table, one_set, whole CASCADE;
