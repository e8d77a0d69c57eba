"""SQLAlchemy and Django on foreign tables: reflection, generated keys, savepoints and upserts."""

import io
from decimal import Decimal

import django
import pytest
import sqlalchemy
from bson import Decimal128, ObjectId
from django.conf import settings
from django.core.management import call_command
from django.db import IntegrityError, connection, models, transaction
from django.db.models.expressions import RawSQL
from sqlalchemy import orm
from sqlalchemy.dialects.postgresql import insert

from support import raises

COLUMNS = "_id text, sku text, price numeric, details jsonb"


@pytest.fixture(autouse=True)
def create_products(pg, mongo):
    mongo.products.create_index("sku", unique=True)
    pg.create_foreign_table("products", COLUMNS)


def list_products(mongo):
    return {product["sku"]: product.get("price") for product in mongo.products.find()}


@pytest.fixture
def engine(pg):
    url = sqlalchemy.URL.create(
        "postgresql+psycopg2",
        pg.user,
        database=pg.database,
        query={"host": str(pg.server.directory), "port": str(pg.server.port)},
    )
    engine = sqlalchemy.create_engine(url)
    yield engine
    engine.dispose()


def reflect_table(engine, name="products"):
    key = sqlalchemy.Column("_id", sqlalchemy.Text, sqlalchemy.FetchedValue(), primary_key=True)
    return sqlalchemy.Table(name, sqlalchemy.MetaData(), key, autoload_with=engine)


@pytest.fixture
def product_class(engine):
    class Product:
        def __init__(self, **values):
            for name, value in values.items():
                setattr(self, name, value)

    orm.registry().map_imperatively(Product, reflect_table(engine))
    return Product


def test_sqlalchemy_reflects_foreign_table(engine):
    assert sqlalchemy.inspect(engine).get_foreign_table_names() == ["products"]
    assert [(column.name, str(column.type)) for column in reflect_table(engine).columns] == [
        ("_id", "TEXT"),
        ("sku", "TEXT"),
        ("price", "NUMERIC"),
        ("details", "JSONB"),
    ]


def test_sqlalchemy_session_creates_updates_and_deletes(engine, product_class, mongo):
    with orm.Session(engine) as session:
        products = [product_class(sku=sku, details={"color": "red"}) for sku in "abc"]
        session.add_all(products)
        session.commit()
        for product in products:
            assert mongo.products.find_one(ObjectId(product._id))["sku"] == product.sku
        session.get(product_class, products[0]._id, with_for_update=True).price = Decimal("1.50")
        session.delete(products[1])
        session.commit()
        is_red = product_class.details["color"].astext == "red"
        assert session.query(product_class).filter(is_red).count() == 2
    assert list_products(mongo) == {"a": Decimal128("1.50"), "c": None}


def test_sqlalchemy_savepoint_survives_duplicate_key(engine, product_class, mongo):
    with orm.Session(engine) as session, session.begin():
        session.add(product_class(sku="a"))
        with pytest.raises(sqlalchemy.exc.IntegrityError), session.begin_nested():
            session.add_all([product_class(sku="b"), product_class(sku="a")])
        session.add(product_class(sku="c"))
    assert list_products(mongo).keys() == {"a", "c"}


def test_sqlalchemy_upserts(pg, engine, product_class, mongo):
    pg.create_foreign_table("prices", COLUMNS, collection="products", primary_key="sku")
    prices = reflect_table(engine, "prices")
    mongo.products.insert_one({"_id": "key", "sku": "a"})
    with orm.Session(engine) as session, session.begin():
        session.merge(product_class(_id="key", sku="b"))
        rows = [{"sku": "b"}, {"sku": "c"}]
        session.execute(insert(reflect_table(engine)).values(rows).on_conflict_do_nothing())
        session.execute(insert(prices).values([{"sku": "c", "price": 2}, {"sku": "d", "price": 3}]))
    assert list_products(mongo) == {"b": None, "c": Decimal128("2"), "d": Decimal128("3")}


@pytest.fixture(scope="module")
def product_model():
    if not settings.configured:
        settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql"}})
        django.setup()

    class Product(models.Model):
        id = models.TextField(primary_key=True, db_column="_id", db_default=RawSQL("NULL", []))
        sku = models.TextField()
        price = models.DecimalField(max_digits=10, decimal_places=2, null=True)
        details = models.JSONField(null=True)

        class Meta:
            app_label = "shop"
            db_table = "products"
            managed = False

    return Product


@pytest.fixture
def objects(pg, product_model):
    """The manager of the Django model, connected to the test's database."""
    connection.settings_dict.update(
        NAME=pg.database, USER=pg.user, HOST=str(pg.server.directory), PORT=pg.server.port
    )
    yield product_model.objects
    connection.close()


def test_django_inspects_foreign_table(objects):
    output = io.StringIO()
    call_command("inspectdb", stdout=output)
    assert "db_table = 'products'" in output.getvalue()
    assert "details = models.JSONField(" in output.getvalue()


def test_django_creates_updates_and_deletes(objects, mongo):
    products = [objects.create(sku="a", details={"color": "red"})]
    products += objects.bulk_create([objects.model(sku=sku) for sku in "bc"])
    for product in products:
        assert mongo.products.find_one(ObjectId(product.id))["sku"] == product.sku
    products[0].price = Decimal("1.50")
    products[0].save()
    objects.filter(details__color="red").update(price=models.F("price") * 2)
    products[1].delete()
    assert list_products(mongo) == {"a": Decimal128("3.00"), "c": None}


def test_django_savepoint_survives_duplicate_key(objects, mongo):
    with transaction.atomic():
        objects.create(sku="a")
        with pytest.raises(IntegrityError), transaction.atomic():
            objects.create(sku="b")
            objects.create(sku="a")
        objects.create(sku="c")
    assert list_products(mongo).keys() == {"a", "c"}


def test_django_upserts(objects, mongo):
    assert [objects.get_or_create(sku="a")[1] for _ in range(2)] == [True, False]
    for sku, price in ("a", 1), ("b", 2), ("b", 3):
        objects.update_or_create(sku=sku, defaults={"price": price})
    objects.bulk_create([objects.model(sku=sku) for sku in "bc"], ignore_conflicts=True)
    assert list_products(mongo) == {"a": Decimal128("1"), "b": Decimal128("3"), "c": None}


def test_postgresql_rejects_merge_and_conflict_target(pg):
    with raises("feature_not_supported"):
        pg.execute_sql("MERGE INTO products USING (SELECT) s ON true WHEN MATCHED THEN DELETE")
    with raises("invalid_column_reference"):
        pg.execute_sql("INSERT INTO products (sku) VALUES ('a') ON CONFLICT (sku) DO NOTHING")
