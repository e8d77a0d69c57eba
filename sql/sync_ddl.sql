\i sql/setup.psql
\pset tuples_only
CALL mongo('{"insert": "items", "documents": [
    {"_id": 1, "name": "nut", "qty": 5, "size": {"mm": 4, "inch": 0.16}}, {"_id": 2, "name": "bolt"}]}');
CREATE TYPE size AS (mm integer);
CREATE FOREIGN TABLE items (_id integer, name text, size size) SERVER mongo;
SELECT mongo_cdc.sync_table('items', 'copy');
CALL mongo_cdc.catch_up('copy');

-- Column changes of the source propagate to a target that the sync created, and existing rows are backfilled.
ALTER FOREIGN TABLE items ADD qty integer;
ALTER FOREIGN TABLE items ALTER name OPTIONS (field 'name');
ALTER FOREIGN TABLE items RENAME name TO label;
ALTER TYPE size ADD ATTRIBUTE inch float8;
CALL mongo_cdc.catch_up('copy');
SELECT to_jsonb(copy) FROM copy ORDER BY _id;
ALTER FOREIGN TABLE items ALTER qty TYPE text;
CALL mongo_cdc.catch_up('copy');
ALTER FOREIGN TABLE items ALTER qty TYPE numeric, DROP size;
ALTER FOREIGN TABLE items OPTIONS (filter '{"name": "nut"}');
CALL mongo_cdc.catch_up('copy');
SELECT to_jsonb(copy) FROM copy ORDER BY _id;

-- DDL that would break the sync is rejected.
ALTER FOREIGN TABLE items DROP _id;
ALTER TABLE copy RENAME qty TO amount;
ALTER TABLE copy DROP CONSTRAINT copy_pkey;
ALTER TABLE copy SET UNLOGGED;
ALTER TABLE copy ADD UNIQUE (label) DEFERRABLE;
DROP FOREIGN TABLE items;

-- DDL is not validated while the sync is paused; resume() validates the result.
SELECT mongo_cdc.pause('copy');
ALTER TABLE copy DROP CONSTRAINT copy_pkey;
SELECT mongo_cdc.resume('copy');
ALTER TABLE copy ADD PRIMARY KEY (_id);
SELECT mongo_cdc.resume('copy');

-- Objects that the sync uses can be renamed.
ALTER TABLE copy DROP qty;
ALTER TABLE copy RENAME TO renamed;
ALTER FOREIGN TABLE items OPTIONS (collection 'items');
ALTER FOREIGN TABLE items RENAME TO source;
ALTER SERVER mongo RENAME TO shop;
SELECT mongo_cdc.command('shop', :'db', '{"insert": "items", "documents": [{"_id": 3, "name": "nut"}]}')->'n';
CALL mongo_cdc.catch_up('copy');
SELECT _id, label FROM renamed ORDER BY 1;
ALTER SERVER shop RENAME TO mongo;

-- Only triggers enabled for replicas fire.
CREATE TABLE audit (what text);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO public.audit VALUES (concat_ws(' ', TG_NAME, TG_OP, OLD._id, NEW._id));
    RETURN coalesce(NEW, OLD);
END $$;
CREATE TRIGGER plain AFTER INSERT OR UPDATE OR DELETE ON renamed FOR EACH ROW EXECUTE FUNCTION audit();
CREATE TRIGGER early BEFORE UPDATE ON renamed FOR EACH ROW EXECUTE FUNCTION audit();
CREATE TRIGGER late AFTER INSERT OR UPDATE OR DELETE ON renamed FOR EACH ROW EXECUTE FUNCTION audit();
ALTER TABLE renamed ENABLE REPLICA TRIGGER early, ENABLE ALWAYS TRIGGER late;
ALTER FOREIGN TABLE source OPTIONS (DROP filter);
CALL mongo_cdc.catch_up('copy');
CALL mongo('{"update": "items", "updates": [{"q": {"_id": 1}, "u": {"$set": {"name": "cap"}}}]}');
CALL mongo('{"delete": "items", "deletes": [{"q": {"_id": 3}, "limit": 1}]}');
CALL mongo_cdc.catch_up('copy');
TABLE audit ORDER BY 1;

-- Dropped tables are removed from the sync, and the name of an empty sync can be reused.
DROP TABLE renamed;
SELECT name, state FROM mongo_cdc.status;
SELECT mongo_cdc.sync_table('source', 'copy');
DROP FOREIGN TABLE source CASCADE;
SELECT count(*) FROM mongo_cdc.targets;

-- An inferred table: its columns and its schema can be renamed.
SELECT mongo_cdc.sync_database('mongo', :'db', 'inferred', name => 'db');
CALL mongo_cdc.catch_up('db');
ALTER TABLE inferred.items RENAME name TO label;
ALTER TABLE inferred.items DROP _extra;
ALTER SCHEMA inferred RENAME TO moved;
CALL mongo('{"insert": "items", "documents": [{"_id": 4, "name": "pin"}]}');
CALL mongo('{"insert": "later", "documents": [{"_id": 1}]}');
CALL mongo_cdc.catch_up('db');
SELECT _id, label FROM moved.items ORDER BY 1;
SELECT target FROM mongo_cdc.targets ORDER BY target::text;
SET client_min_messages = warning;
DROP SCHEMA moved CASCADE;
SELECT name, state FROM mongo_cdc.status ORDER BY 1;
DROP SERVER mongo CASCADE;
SELECT count(*) FROM mongo_cdc.status;
