\i sql/setup.psql
CALL mongo('{"insert": "items", "documents": [
    {"_id": 1, "name": "nut", "qty": 5, "size": {"mm": 4}},
    {"_id": 2, "name": "bolt", "qty": 7, "tags": ["steel"]},
    {"_id": 3, "name": "washer"}]}');
CREATE FOREIGN TABLE items (_id integer, name text, qty integer, tags text[], "size.mm" integer)
    SERVER mongo;

-- The target is created, and its primary key is added after the snapshot.
SELECT mongo_cdc.sync_table('items', 'public.copy');
SELECT name, state, consistent, parked_rows FROM mongo_cdc.status;
CALL mongo_cdc.catch_up('copy');
TABLE copy ORDER BY 1;
\d copy
SELECT name, state FROM mongo_cdc.status;
TABLE mongo_cdc.targets;
SELECT name, resume_token::json->>'_data' ~ '^82[0-9A-F]+$' AS has_token, cluster_time > now() - interval '1 min' AS recent
FROM mongo_cdc.checkpoints;

-- Each type of change event, and several events for one _id.
CALL mongo('{"insert": "items", "documents": [{"_id": 4, "name": "rivet"}, {"_id": 5}, {"_id": 6}]}');
CALL mongo('{"update": "items", "updates": [
    {"q": {"_id": 1}, "u": {"$inc": {"qty": 1}}},
    {"q": {"_id": 1}, "u": {"$unset": {"name": 1}}},
    {"q": {"_id": 2}, "u": {"$set": {"size.mm": 8}, "$push": {"tags": "zinc"}}},
    {"q": {"_id": 4}, "u": {"$set": {"qty": 1}}},
    {"q": {"_id": 5}, "u": {"name": "replaced"}}]}');
CALL mongo('{"delete": "items", "deletes": [{"q": {"_id": {"$in": [3, 6]}}, "limit": 0}]}');
CALL mongo_cdc.catch_up('copy');
TABLE copy ORDER BY 1;
SELECT * FROM mongo_cdc.verify('copy');

-- The control functions are transactional.
BEGIN;
SELECT mongo_cdc.pause('copy');
ROLLBACK;
SELECT state FROM mongo_cdc.status;
SELECT mongo_cdc.pause('copy');
SELECT state FROM mongo_cdc.status;
CALL mongo_cdc.catch_up('copy');
SELECT mongo_cdc.resume('copy');
SELECT mongo_cdc.wait('copy');
BEGIN;
CALL mongo_cdc.catch_up('copy');
ROLLBACK;
SELECT mongo_cdc.pause(' Copy');
SELECT mongo_cdc.pause(NULL);

-- verify and resync; equal rows are not rewritten.
DELETE FROM copy WHERE _id = 1;
SET session_replication_role = replica;
DELETE FROM copy WHERE _id = 1;
UPDATE copy SET qty = -qty WHERE _id = 2;
INSERT INTO copy (_id) VALUES (99);
RESET session_replication_role;
CREATE TEMP TABLE before AS SELECT _id, xmin AS version FROM copy;
SELECT * FROM mongo_cdc.verify('copy') ORDER BY _id;
SELECT mongo_cdc.resync('copy');
SELECT state, consistent FROM mongo_cdc.status;
SELECT * FROM mongo_cdc.verify('copy');
CALL mongo_cdc.catch_up('copy');
SELECT * FROM mongo_cdc.verify('copy', 'copy');
SELECT _id, copy.xmin = version AS untouched FROM copy LEFT JOIN before USING (_id) ORDER BY 1;

-- The columns of an existing target are matched by name; the sync does not write the others.
CREATE TABLE existing_target (
    id serial PRIMARY KEY, qty bigint, _id integer UNIQUE, note text DEFAULT 'new',
    doubled bigint GENERATED ALWAYS AS (qty * 2) STORED);
SELECT mongo_cdc.sync_table('items', 'existing_target', 'copy', '{"filter": {"qty": {"$gte": 6}}}');
CALL mongo_cdc.catch_up('copy');
UPDATE existing_target SET note = 'seen';
CALL mongo('{"update": "items", "updates": [
    {"q": {"_id": 1}, "u": {"$set": {"qty": 0}}},
    {"q": {"_id": 2}, "u": {"$set": {"qty": 10}}},
    {"q": {"_id": 4}, "u": {"$set": {"qty": 6}}}]}');
CALL mongo_cdc.catch_up('copy');
TABLE existing_target ORDER BY _id;
SELECT mongo_cdc.alter_sync('copy', '{"filter": null}');
SELECT mongo_cdc.alter_sync('copy', '{"mode": "changelog"}');
SELECT mongo_cdc.alter_sync('copy', '{"max_columns": 5}');
CALL mongo_cdc.catch_up('copy');
SELECT _id, qty, note, doubled FROM existing_target ORDER BY _id;

SELECT mongo_cdc.remove_table('copy', 'existing_target');
SELECT mongo_cdc.remove_table('copy', 'existing_target');
SELECT mongo_cdc.drop_sync('copy');
SELECT (SELECT count(*) FROM mongo_cdc.status) AS syncs, (SELECT count(*) FROM mongo_cdc.sync_feeds) AS collections,
    (SELECT count(*) FROM copy) AS rows_kept;

-- A target that is not empty.
SELECT mongo_cdc.sync_table('items', 'copy');
INSERT INTO copy (_id) VALUES (99);
SELECT mongo_cdc.sync_table('items', 'copy', options => '{"Existing-Rows": "OVERWRITE"}');
CALL mongo_cdc.catch_up('copy');
SELECT _id FROM copy ORDER BY 1;

-- Invalid calls, and the fixes that their hints suggest.
SELECT mongo_cdc.sync_table('items', 'copy');
SELECT mongo_cdc.sync_table('items', 'copy', 'other');
CREATE TABLE no_index (_id integer);
SELECT mongo_cdc.sync_table('items', 'no_index');
CREATE TABLE no_id (name text);
SELECT mongo_cdc.sync_table('items', 'no_id');
CREATE TABLE json_id (_id jsonb PRIMARY KEY);
SELECT mongo_cdc.sync_table('items', 'json_id');
CREATE TABLE deferred (_id integer PRIMARY KEY DEFERRABLE);
SELECT mongo_cdc.sync_table('items', 'deferred');
CREATE UNLOGGED TABLE unlogged (_id integer PRIMARY KEY);
SELECT mongo_cdc.sync_table('items', 'unlogged');
SELECT mongo_cdc.sync_table('items', 'pg_catalog.pg_class');
SELECT mongo_cdc.sync_table('items', 'mongo_cdc.rejects');
CREATE FOREIGN TABLE itmes (_id integer) SERVER mongo;
SELECT mongo_cdc.sync_table('itmes', 't');
CREATE FOREIGN TABLE no_id_column (name text) SERVER mongo OPTIONS (collection 'items');
SELECT mongo_cdc.sync_table('no_id_column', 't');
CALL mongo('{"create": "items_view", "viewOn": "items", "pipeline": []}');
CREATE FOREIGN TABLE items_view (_id integer) SERVER mongo;
SELECT mongo_cdc.sync_table('items_view', 't');
CALL mongo('{"insert": "camel", "documents": [{"_id": 1, "createdAt": 1}]}');
CREATE FOREIGN TABLE camel (_id integer, createdAt integer) SERVER mongo;
SELECT mongo_cdc.sync_table('camel', 't');
SELECT mongo_cdc.sync_table('items', 't', options => '{"scan.startup.mode": "timestamp"}');
SELECT mongo_cdc.sync_table('items', 't', options => '{"scan.startup.timestamp-millis": 1700000000000}');
SELECT mongo_cdc.sync_table('items', 't', options => '{"on_eror": "park"}');
SELECT name FROM mongo_cdc.status;
