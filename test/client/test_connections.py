"""Authentication, TLS, the connection cache, and the restrictions on non-superusers."""

import time

import pytest

from support import MongoDB, Proxy, fail_point, find_free_port, raises, wait_until
from support.tls import CertificateAuthority

PASSWORD = "p%@:/#+1"
CANNOT_CONNECT = "sqlclient_unable_to_establish_sqlconnection"
# The resolver rejects a label of this length without querying a name server.
# mongod treats the name as local, which a member of a set on loopback must be.
UNRESOLVABLE_HOST = "127." + "x" * 70 + ".invalid"


def run_command(pg, document, server="s", database="admin"):
    return pg.fetch_value("SELECT mongo_cdc.command(%s, %s, %s)", server, database, document)


def send_ping(pg, server="s"):
    return run_command(pg, {"ping": 1}, server)["ok"] == 1


def get_authenticated_users(pg):
    users = run_command(pg, {"connectionStatus": 1})["authInfo"]["authenticatedUsers"]
    return [user["user"] for user in users]


@pytest.fixture
def credentials(secured, database_name):
    """The user mapping of a new MongoDB user."""
    secured.client.admin.command("createUser", database_name, pwd=PASSWORD, roles=[])
    return {"username": database_name, "password": PASSWORD}


@pytest.fixture
def non_superuser(extension_pg, database_name):
    """A session of a role that may create servers and run commands."""
    extension_pg.execute_sql(
        f"CREATE ROLE {database_name} LOGIN;"
        f"GRANT USAGE ON FOREIGN DATA WRAPPER mongo_cdc_fdw TO {database_name};"
        f"GRANT USAGE ON SCHEMA mongo_cdc TO {database_name};"
        f"GRANT EXECUTE ON FUNCTION mongo_cdc.command TO {database_name}"
    )
    with extension_pg.open_session(database_name) as session:
        yield session


@pytest.mark.parametrize(
    "mechanism", ["", "=DEFAULT", "=SCRAM-SHA-1", "=SCRAM-SHA-256", " = scram-sha-256"]
)
def test_scram_authenticates_over_tls(extension_pg, secured, credentials, mechanism):
    mechanism_option = f"&authMechanism{mechanism}" if mechanism else ""
    extension_pg.create_server("s", credentials, uri=secured.uri + mechanism_option)
    assert get_authenticated_users(extension_pg) == [credentials["username"]]


def test_credentials_accept_special_characters(extension_pg, secured):
    credentials = {"username": "zoë @x:y/%41", "password": " pä ß'\"\\&?=%41 "}
    secured.client["people"].command(
        "createUser", credentials["username"], pwd=credentials["password"], roles=[]
    )
    options = secured.uri.partition("?")[2] + "&authSource=people"
    extension_pg.create_server(
        "s", credentials, hosts=secured.hosts + ",", connection_options=options
    )
    assert get_authenticated_users(extension_pg) == [credentials["username"]]


def test_wrong_password_is_reported_without_its_value(extension_pg, secured, credentials):
    extension_pg.create_server("s", credentials | {"password": "wrong-secret"}, uri=secured.uri)
    with raises("invalid_password", match="user mapping") as error:
        send_ping(extension_pg)
    assert "wrong-secret" not in error.text + extension_pg.read_log()

    extension_pg.execute_sql(
        "ALTER USER MAPPING FOR CURRENT_USER SERVER s OPTIONS (SET password %s)", PASSWORD
    )
    assert get_authenticated_users(extension_pg) == [credentials["username"]]


def test_missing_credentials_error_mentions_user_mapping(extension_pg, secured):
    extension_pg.create_server("s", uri=secured.uri)
    with raises("insufficient_privilege", match="user mapping"):
        run_command(extension_pg, {"find": "items"}, database="store")


@pytest.mark.parametrize(
    "mapping", [{"username": "app"}, {"username": "app", "password": ""}, {"password": "x"}]
)
def test_incomplete_credentials_are_rejected(extension_pg, secured, mapping):
    extension_pg.create_server("s", mapping, uri=secured.uri)
    with raises("invalid_authorization_specification", match="has no (password|username)"):
        send_ping(extension_pg)


@pytest.mark.parametrize("key_password", ["", "key-secret"])
def test_x509_authenticates_certificate_subject(
    extension_pg, secured, authority, database_name, key_password
):
    subject = f"CN={database_name},O=Clients"
    secured.client["$external"].command("createUser", subject, roles=[])
    key = authority.issue_certificate(f"/O=Clients/CN={database_name}", password=key_password)
    mapping = {"tls_certificate_key_file_password": key_password} if key_password else {}
    uri = f"{secured.uri}&authMechanism=MONGODB-X509&tlsCertificateKeyFile={key}"
    extension_pg.create_server("s", mapping, uri=uri)
    assert get_authenticated_users(extension_pg) == [subject]


@pytest.mark.parametrize("mapping", [{}, {"tls_certificate_key_file_password": "wrong-secret"}])
def test_undecryptable_key_is_reported_without_prompt(extension_pg, secured, authority, mapping):
    key = authority.issue_certificate("/O=Clients/CN=locked", password="key-secret")
    extension_pg.create_server("s", mapping, uri=f"{secured.uri}&tlsCertificateKeyFile={key}")
    with raises(match="(?i)key") as error:
        send_ping(extension_pg)
    assert "wrong-secret" not in error.text + extension_pg.read_log()
    assert "pass phrase" not in extension_pg.read_log()


@pytest.mark.parametrize(
    "options", ["tls=true", "ssl=true", "TLS=true", "tlsInsecure=true", "tlsCAFile={ca}"]
)
def test_tls_never_falls_back_to_plaintext(extension_pg, standalone, authority, options):
    options = options.format(ca=authority.certificate)
    extension_pg.create_server("s", uri=f"{standalone.uri}?{options}")
    with raises(CANNOT_CONNECT, match="TLS"):
        send_ping(extension_pg)


def test_certificate_from_another_authority_is_rejected(extension_pg, secured, workspace):
    other = CertificateAuthority(workspace).certificate
    extension_pg.create_server("s", uri=f"mongodb://{secured.hosts}/?tlsCAFile={other}")
    with raises(CANNOT_CONNECT, match="(?i)certificate"):
        send_ping(extension_pg)


def test_certificate_for_another_host_is_rejected(extension_pg, authority):
    other_host = authority.start_mongodb(host="DNS:elsewhere.invalid")
    extension_pg.create_server("s", uri=other_host.uri)
    with raises(CANNOT_CONNECT, match="(?i)certificate"):
        send_ping(extension_pg)
    extension_pg.create_server("unverified", uri=f"{other_host.uri}&tlsAllowInvalidHostnames=true")
    assert send_ping(extension_pg, "unverified")
    other_host.nodes[0].kill()


def test_missing_ca_file_is_reported(extension_pg, secured, authority):
    absent = authority.directory / "absent.crt"
    extension_pg.create_server("s", uri=f"mongodb://{secured.hosts}/?tlsCAFile={absent}")
    with raises(match="absent.crt|tlsCAFile"):
        send_ping(extension_pg)


def test_connection_refused_error_names_port(extension_pg):
    port = find_free_port()
    extension_pg.create_server("s", uri=f"mongodb://127.0.0.1:{port}")
    with raises(CANNOT_CONNECT, match=f"127.0.0.1:{port}.*refused"):
        send_ping(extension_pg)


def test_resolution_error_names_host(extension_pg):
    extension_pg.create_server("s", hosts=UNRESOLVABLE_HOST)
    with raises(CANNOT_CONNECT, match=UNRESOLVABLE_HOST):
        send_ping(extension_pg)


def test_wrong_replica_set_name_raises_error(extension_pg, replica_set):
    extension_pg.create_server("s", uri=f"mongodb://{replica_set.hosts}/?replicaSet=other")
    with raises(CANNOT_CONNECT, match="replicaSet"):
        send_ping(extension_pg)


def test_unresolvable_member_is_skipped(extension_pg, workspace):
    """libmongoc 1.23 deadlocks on such a member if it uses its own stream initiator."""
    deployment = MongoDB.replica_set(workspace)
    admin = deployment.client.admin
    configuration = admin.command("replSetGetConfig")["config"]
    configuration["members"].append(
        {"_id": 1, "host": UNRESOLVABLE_HOST, "votes": 0, "priority": 0}
    )
    admin.command("replSetReconfig", configuration, force=True)
    extension_pg.create_server("s", uri=deployment.uri)
    assert send_ping(extension_pg)
    deployment.nodes[0].kill()


@pytest.mark.parametrize("option", ["connect", "socket", "serverSelection"])
def test_extreme_timeout_values_still_connect(extension_pg, replica_set, option):
    for number, value in enumerate([2**31 - 1, 0, -1]):
        extension_pg.create_server(f"s{number}", uri=f"{replica_set.uri}&{option}TimeoutMS={value}")
        assert send_ping(extension_pg, f"s{number}")


def test_socket_timeout_ends_slow_command(extension_pg, proxy):
    extension_pg.create_server("s", uri=f"{proxy.uri}&socketTimeoutMS=300")
    assert send_ping(extension_pg)
    with proxy.suspend(), raises("connection_failure"):
        send_ping(extension_pg)
    assert send_ping(extension_pg)


@pytest.mark.parametrize(
    "database, document",
    [
        ("", {"ping": 1}),
        ("a.b", {"find": "items"}),
        ("d" * 5000, {"find": "items"}),
        ("store", {}),
        ("store", {"": 1}),
        ("store", {"find": ""}),
        ("store", {"find": None}),
        ("store", {"find": "a\0b"}),
        ("store", {"aggregate": "items", "pipeline": [1], "cursor": {}}),
        ("store", {"insert": "items", "documents": []}),
        ("store", {"insert": "items", "documents": [{"text": "x" * 17_000_000}]}),
        ("store", {"getMore": {"$numberLong": "1"}, "collection": ""}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_command_raises_error(pg, database, document):
    with raises():
        run_command(pg, document, "mongo", database)
    assert send_ping(pg, "mongo")


def test_empty_collection_name_is_rejected(pg):
    with raises(match="collection"):
        pg.create_foreign_table("items", "_id text", collection="")
        pg.execute_sql("TABLE items")


def test_session_reuses_one_connection(extension_pg, proxy):
    extension_pg.create_server("s", uri=proxy.uri)
    for _ in range(20):
        assert send_ping(extension_pg)
    assert proxy.connection_count == 1


def test_alter_server_takes_effect_in_other_sessions(extension_pg, replica_set, standalone):
    with Proxy(replica_set.wait_for_primary().port) as first, extension_pg.open_session() as other:
        extension_pg.create_server("s", uri=first.uri)
        assert "setName" in run_command(other, {"isMaster": 1})
        extension_pg.execute_sql("ALTER SERVER s OPTIONS (SET uri %s)", standalone.uri)
        assert "setName" not in run_command(other, {"isMaster": 1})
        wait_until(lambda: len(first.connections), equals=0)


def test_alter_user_mapping_takes_effect_in_other_sessions(extension_pg, secured, credentials):
    extension_pg.create_server("s", {"username": "root", "password": "root"}, uri=secured.uri)
    with extension_pg.open_session() as other:
        assert get_authenticated_users(other) == ["root"]
        extension_pg.execute_sql(
            "ALTER USER MAPPING FOR CURRENT_USER SERVER s"
            " OPTIONS (SET username %s, SET password %s)",
            *credentials.values(),
        )
        assert get_authenticated_users(other) == [credentials["username"]]
        extension_pg.execute_sql("DROP USER MAPPING FOR CURRENT_USER SERVER s")
        with raises("undefined_object", match="CREATE USER MAPPING"):
            send_ping(other)


def test_session_reconnects_after_connection_loss(extension_pg, proxy, deployment):
    extension_pg.create_server("s", uri=proxy.uri)
    assert send_ping(extension_pg)
    with fail_point(deployment, failCommands=["ping"], closeConnection=True):
        with raises("connection_failure"):
            send_ping(extension_pg)
    assert send_ping(extension_pg)


def test_connection_closed_while_idle_is_replaced(extension_pg, proxy):
    extension_pg.create_server("s", uri=proxy.uri)
    assert send_ping(extension_pg)
    proxy.close_connections()
    wait_until(lambda: len(proxy.connections), equals=0)
    time.sleep(1.1)  # The driver checks a socket only after a second of idleness.
    assert send_ping(extension_pg)


@pytest.mark.parametrize(
    "options",
    [
        {"uri": "mongodb://app:top-secret@db.invalid/"},
        {"uri": "mongodb+srv://app:top-secret@db.invalid/?retryWrites=true&w=majority"},
        {"uri": "mongodb://app:a@/?top-secret@db.invalid/"},
        {"uri": "mongodb://app:a/b?c=top-secret@db.invalid/"},
        {"uri": "mongodb://db.invalid/?tlsCertificateKeyFilePassword=top-secret"},
        {"uri": "mongodb://db.invalid/?authMechanismProperties=AWS_SESSION_TOKEN:top-secret"},
        {"uri": "mongodb://db.invalid/?authMechanismProperties=aws_session_token:top-secret"},
        {"uri": "mongodb://app:p@db.invalid/?proxyPassword=a@top-secret"},
        {"uri": "mongodb://db.invalid/?tls=true;tlsCertificateKeyFilePassword=top-secret"},
        {"uri": "mongodb://db.invalid/?appName=a;password=top-secret"},
        {"hosts": "app:top-secret@db.invalid"},
        {"hosts": "db.invalid", "connection_options": "password=top-secret"},
        {"hosts": "db.invalid", "password": "top-secret"},
    ],
    ids=str,
)
def test_secret_in_server_option_is_rejected_and_not_logged(extension_pg, options):
    with raises(match="(?i)user mapping") as error:
        extension_pg.create_server("s", **options)
    assert "top-secret" not in error.text + extension_pg.read_log()


def test_rejected_user_mapping_is_not_logged(extension_pg, standalone):
    with raises(match="password") as error:
        extension_pg.create_server(
            "s", {"username": "a", "pasword": "top-secret"}, uri=standalone.uri
        )
    assert "top-secret" not in error.text + extension_pg.read_log()


def test_failed_command_is_not_logged(pg):
    with raises() as error:
        run_command(pg, {"createUser": "app", "pwd": "top-secret", "roles": 1}, "mongo")
    assert "top-secret" not in error.text + pg.read_log()


def test_debug5_log_contains_no_password(extension_pg, secured, credentials):
    extension_pg.create_server("s", credentials, uri=secured.uri)
    extension_pg.execute_sql("SET log_min_messages = debug5; SET client_min_messages = debug5")
    assert send_ping(extension_pg)
    assert PASSWORD not in extension_pg.read_log() + "".join(extension_pg.notices)


@pytest.mark.parametrize(
    "suffix",
    [
        "db.invalid/?tlsCAFile={files}/a",
        "db.invalid/?TLSCAFILE={files}/a",
        "db.invalid/?sslCertificateAuthorityFile={files}/a",
        "db.invalid/?tlsCertificateKeyFile={files}/a",
        "db.invalid/?sslClientCertificateKeyFile={files}/a",
        "db.invalid/?authMechanism=MONGODB-X509",
        "db.invalid/?authMechanism=mongodb-aws",
        "db.invalid/?authMechanism=MONGODB-OIDC",
        "db.invalid/?authMechanism=GSSAPI",
        "db.invalid/?authMechanismProperties=SERVICE_NAME:other",
        "{escaped_files}%2Fmongodb.sock",
        "db.invalid,{escaped_files}%2Fmongodb.sock",
    ],
)
def test_local_files_and_host_identity_require_superuser(non_superuser, tmp_path, suffix):
    uri = "mongodb://" + suffix.format(
        files=tmp_path, escaped_files=str(tmp_path).replace("/", "%2F")
    )
    with raises("insufficient_privilege", match="superuser"):
        non_superuser.create_server("s", uri=uri)


def test_server_transferred_to_non_superuser_cannot_use_local_files(
    extension_pg, non_superuser, secured, credentials
):
    extension_pg.create_server("s", credentials, uri=secured.uri)
    assert send_ping(extension_pg)
    extension_pg.execute_sql(f"ALTER SERVER s OWNER TO {non_superuser.user}")
    with raises("insufficient_privilege", match="tlsCAFile"):
        send_ping(extension_pg)


def test_non_superuser_needs_password_unless_superuser_waives_it(
    extension_pg, non_superuser, standalone
):
    non_superuser.create_server("s", uri=standalone.uri)
    with raises(match="password is required"):
        send_ping(non_superuser)
    waive_password = (
        f"ALTER USER MAPPING FOR {non_superuser.user} SERVER s OPTIONS (password_required 'false')"
    )
    with raises("insufficient_privilege"):
        non_superuser.execute_sql(waive_password)
    extension_pg.execute_sql(waive_password)
    assert send_ping(non_superuser)


def test_arbitrary_password_fails_on_server_without_authentication(non_superuser, standalone):
    non_superuser.create_server("s", {"username": "a", "password": "b"}, uri=standalone.uri)
    with raises("invalid_password"):
        send_ping(non_superuser)


def test_role_uses_its_own_mapping_and_needs_usage(
    extension_pg, non_superuser, secured, credentials
):
    extension_pg.create_server("s", {"username": "root", "password": "root"}, uri=secured.uri)
    assert get_authenticated_users(extension_pg) == ["root"]
    extension_pg.execute_sql(f"SET ROLE {non_superuser.user}")
    with raises("insufficient_privilege", match="foreign server"):
        send_ping(extension_pg)
    extension_pg.execute_sql(f"RESET ROLE; GRANT USAGE ON FOREIGN SERVER s TO {non_superuser.user}")
    extension_pg.execute_sql(f"SET ROLE {non_superuser.user}")
    with raises("undefined_object", match="user mapping"):
        send_ping(extension_pg)
    non_superuser.execute_sql(
        f"CREATE USER MAPPING FOR CURRENT_USER SERVER s {non_superuser.format_options(credentials)}"
    )
    assert get_authenticated_users(extension_pg) == [credentials["username"]]


def test_non_superuser_cannot_authenticate_with_server_certificate(
    extension_pg, non_superuser, secured, authority, credentials
):
    key = authority.issue_certificate("/O=Clients/CN=borrowed")
    uri = f"{secured.uri}&authMechanism=MONGODB-X509&tlsCertificateKeyFile={key}"
    extension_pg.create_server("s", uri=uri)
    extension_pg.execute_sql(f"GRANT USAGE ON FOREIGN SERVER s TO {non_superuser.user}")
    non_superuser.execute_sql(
        f"CREATE USER MAPPING FOR CURRENT_USER SERVER s {non_superuser.format_options(credentials)}"
    )
    with raises(match="password is required"):
        send_ping(non_superuser)


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII", "EUC_JP"])
def test_non_utf8_database_is_rejected(postgres, standalone, encoding):
    with postgres.create_database(encoding, f"ENCODING '{encoding}'") as pg:
        pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        pg.create_server("s", uri=standalone.uri)
        pg.create_foreign_table("items", "_id text", "s", database="store")
        for use in (lambda: send_ping(pg), lambda: pg.execute_sql("TABLE items")):
            with raises("feature_not_supported", match=f"UTF8.*{encoding}"):
                use()
    postgres.drop_database(encoding)


def test_explain_and_catalog_views_show_no_password(extension_pg, secured, non_superuser, mongo):
    secured.client.admin.command("createUser", mongo.name, pwd=PASSWORD, roles=["readAnyDatabase"])
    extension_pg.create_server("s", {"username": mongo.name, "password": PASSWORD}, uri=secured.uri)
    extension_pg.create_foreign_table("items", "_id text", "s", database="store")
    outputs = [
        extension_pg.execute_sql("EXPLAIN (ANALYZE, VERBOSE) SELECT * FROM items WHERE _id = 'a'")
    ]
    for view in ("pg_foreign_server", "pg_user_mappings", "pg_foreign_table"):
        outputs.append(non_superuser.execute_sql(f"TABLE {view}"))
    assert PASSWORD not in repr(outputs) + "".join(extension_pg.notices)
