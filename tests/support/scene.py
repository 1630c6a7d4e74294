"""Two owners' policies of every kind, and all that pgttl generates for them."""

from tests.support.db import FUTURE, PAST
from tests.support.waiting import wait_for

ALICE = f"""
CREATE TABLE t (id int PRIMARY KEY, expires_at timestamptz);
CREATE TABLE child (id int REFERENCES t);
CREATE TABLE holds (doc_id int);
INSERT INTO t VALUES (1, {PAST}), (2, {PAST}), (3, {PAST}), (4, {FUTURE});
INSERT INTO child VALUES (2); INSERT INTO holds VALUES (3);
SELECT pgttl.create_policy('t', 'expires_at', unless =>
    'EXISTS (SELECT FROM holds WHERE doc_id = id)');
SELECT pgttl.configure('t', 'retry_after', '1 hour'), pgttl.create_live_view('t', 'live');
CREATE TABLE decisions (id int PRIMARY KEY, day date, status varchar(9) DEFAULT 'open');
SELECT pgttl.create_policy('decisions', 'day', time_zone => 'UTC', action => 'update',
    only_when => $$status IN ('open', 'new')$$, changes => $$status = 'expired'$$);
SELECT pgttl.subscribe('mail', emit_deletes => true)"""
BOB = """
CREATE TABLE docs (id int PRIMARY KEY, doc jsonb); CREATE TABLE kept (LIKE docs);
SELECT pgttl.create_policy('docs', $$doc ->> 'at'$$, action => 'archive', archive_to => 'kept');
CREATE INDEX mine ON docs (pgttl.plus(to_timestamp(id), '1 day'));
CREATE TABLE jobs (id int PRIMARY KEY, at bigint);
CREATE FUNCTION finish(due jobs[]) RETURNS void LANGUAGE sql
    AS 'DELETE FROM jobs WHERE id IN (SELECT id FROM unnest(due))';
SELECT pgttl.create_policy('jobs', 'at', epoch_unit => 's', action => 'call', routine => 'finish');
CREATE TABLE logs (at timestamptz) PARTITION BY RANGE (at);
SELECT pgttl.create_policy('logs', 'at', after => '1 day', action => 'drop_partition');
CREATE VIEW report AS SELECT s.policy, s.state, p.archive_to FROM pgttl.status s
    JOIN pgttl.policies p USING (policy)"""
VIEWS = ("policies", "audit", "batches", "events", "subscriptions", "failures")
GENERATED = r"""
    SELECT pg_get_functiondef(oid) || proowner::regrole || ARRAY(
        SELECT unnest(coalesce(proacl, acldefault('f', proowner)))::text ORDER BY 1)::text
    FROM pg_proc WHERE pronamespace::regnamespace::text LIKE 'pgttl%'
    UNION ALL SELECT pg_get_triggerdef(oid) || tgenabled::text FROM pg_trigger
        WHERE NOT tgisinternal
    UNION ALL SELECT pg_get_statisticsobjdef(oid) FROM pg_statistic_ext
    UNION ALL SELECT relname || pg_get_viewdef(oid) || concat(reloptions, relacl) FROM pg_class
    WHERE relkind = 'v' AND relnamespace::regnamespace::text ~ '^(public|pgttl)'
    UNION ALL SELECT (to_jsonb(p) - 'index_tags' - 'paused_at')::text FROM pgttl._policies p
    ORDER BY 1"""


class Scene:
    """Two owners, neither of them the installer, with a policy for every action."""

    def __init__(self, db, like=None):
        self.db = db
        if like:
            for user in (like.alice.user, like.bob.user):
                db(f"SELECT pgttl.grant_access('{user}', 'owner')")
                db(f"GRANT CREATE ON SCHEMA public TO {user}")
            self.alice, self.bob = db.session(like.alice.user), db.session(like.bob.user)
        else:
            self.alice, self.bob = db.role("alice", "owner"), db.role("bob", "owner")
        self.alice(ALICE)
        self.bob(BOB)
        self.columns = {view: db(f"TABLE pgttl.{view}").description for view in VIEWS}
        self.write(db, 10)
        assert db.run() == 6

    def write(self, db, key):
        db.session(self.alice.conn.info.user)(f"""INSERT INTO t VALUES ({key}, {PAST});
            INSERT INTO decisions VALUES ({key}, '2000-01-01')""")
        db.session(self.bob.conn.info.user)(f"""
            INSERT INTO docs VALUES ({key}, '{{"at": "2000-01-01"}}');
            INSERT INTO jobs VALUES ({key}, 1e9);
            CREATE TABLE logs_{key} PARTITION OF logs
                FOR VALUES FROM ('20{key}-01-01') TO ('20{key}-02-01')""")

    def stored(self, db):
        rows = {}
        for view, columns in self.columns.items():
            names = ", ".join(f'"{column.name}"' for column in columns)
            rows[view] = db.column(f"SELECT ({names})::text FROM pgttl.{view} ORDER BY 1")
        return rows

    def assert_works(self, db):
        db.supervise().asleep()
        self.write(db, 11)
        db("SELECT pgttl.wake('logs')")
        wait_for(lambda: db.count("pgttl.audit") == 11)
        alice, bob = db.session(self.alice.user), db.session(self.bob.user)
        assert alice.ids() == [2, 3, 4]
        assert alice.ids("live") == [3, 4]
        assert bob.ids("kept") == [10, 11]
        assert bob.column("SELECT state FROM report") == ["ok"] * 3
        wait_for(lambda: "stale" not in db.findings())
