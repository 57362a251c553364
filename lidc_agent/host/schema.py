"""The schema of the agent's database, as the steps that build it. Each package's `store` has the queries."""

# Step N takes the database from format N to N + 1. A released step is never edited.
MIGRATIONS = (
    """
    CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL);
    CREATE TABLE invitations (digest BLOB PRIMARY KEY, body BLOB NOT NULL, used_by BLOB);
    CREATE TABLE tokens (
        digest BLOB PRIMARY KEY, id TEXT NOT NULL, user TEXT NOT NULL, expires_at REAL NOT NULL, body BLOB NOT NULL);
    CREATE TABLE chains (key_name BLOB PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE records (key TEXT PRIMARY KEY, wire BLOB NOT NULL);
    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL,
        settled INTEGER NOT NULL, state TEXT NOT NULL, turn INTEGER NOT NULL, body BLOB NOT NULL);
    CREATE INDEX jobs_by_state ON jobs (state, owner, number);
    CREATE INDEX jobs_by_owner ON jobs (owner, number);
    CREATE INDEX jobs_by_turn ON jobs (turn);
    CREATE INDEX jobs_unsettled ON jobs (number) WHERE NOT settled;
    CREATE TABLE copies (
        id TEXT NOT NULL UNIQUE, home TEXT NOT NULL, lacks_inputs INTEGER NOT NULL, body BLOB NOT NULL);
    CREATE INDEX copies_by_home ON copies (home, lacks_inputs);
    CREATE TABLE attempts (
        home TEXT NOT NULL, job TEXT NOT NULL, attempt INTEGER NOT NULL,
        settled INTEGER NOT NULL, body BLOB NOT NULL, PRIMARY KEY (job, home, attempt));
    CREATE INDEX attempts_unsettled ON attempts (job) WHERE NOT settled;
    CREATE TABLE batches (id TEXT PRIMARY KEY, owner TEXT NOT NULL, body BLOB NOT NULL);
    CREATE TABLE samples (
        batch TEXT NOT NULL, name TEXT NOT NULL, place INTEGER NOT NULL, job TEXT, mark BLOB, state TEXT,
        turn INTEGER NOT NULL, PRIMARY KEY (batch, name));
    CREATE INDEX samples_by_turn ON samples (batch, turn);
    CREATE INDEX samples_by_state ON samples (batch, state);
    CREATE TABLE results (
        key BLOB NOT NULL, owner TEXT NOT NULL, maker TEXT NOT NULL, job TEXT NOT NULL,
        PRIMARY KEY (key, owner, maker));
    CREATE TABLE runs (number INTEGER PRIMARY KEY, app TEXT NOT NULL, body BLOB NOT NULL);
    CREATE INDEX runs_by_app ON runs (app, number);
    CREATE TABLE rates (cluster TEXT PRIMARY KEY, bytes_per_s REAL NOT NULL);
    CREATE TABLE contents (
        id INTEGER PRIMARY KEY AUTOINCREMENT, authority TEXT NOT NULL, digest BLOB NOT NULL,
        org TEXT NOT NULL, user TEXT NOT NULL, size INTEGER NOT NULL, root TEXT NOT NULL,
        whole INTEGER NOT NULL, keepers INTEGER NOT NULL, used_at REAL NOT NULL, UNIQUE (authority, digest));
    CREATE INDEX contents_unkept ON contents (used_at) WHERE NOT keepers;
    CREATE TABLE listings (content INTEGER PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE blob_uses (
        blob BLOB NOT NULL, authority TEXT NOT NULL, content INTEGER NOT NULL,
        PRIMARY KEY (blob, authority, content)) WITHOUT ROWID;
    CREATE TABLE datasets (path TEXT PRIMARY KEY, owner TEXT NOT NULL, access BLOB NOT NULL, used_at REAL);
    CREATE INDEX datasets_by_owner ON datasets (owner, path);
    CREATE INDEX datasets_expiring ON datasets (used_at) WHERE used_at IS NOT NULL;
    CREATE TABLE versions (
        path TEXT NOT NULL, version INTEGER NOT NULL, manifest BLOB NOT NULL, content INTEGER,
        PRIMARY KEY (path, version));
    CREATE TABLE needs (job TEXT NOT NULL, path TEXT NOT NULL, PRIMARY KEY (job, path));
    CREATE INDEX needs_by_path ON needs (path);
    CREATE TABLE holds (job TEXT NOT NULL, content INTEGER NOT NULL, PRIMARY KEY (job, content));
    CREATE TABLE permits (
        user TEXT NOT NULL, name TEXT NOT NULL, wire BLOB NOT NULL, until REAL NOT NULL, PRIMARY KEY (user, name));
    CREATE TABLE pinned_copies (
        user TEXT NOT NULL, name TEXT NOT NULL, manifest BLOB NOT NULL, content INTEGER NOT NULL,
        PRIMARY KEY (user, name));
    CREATE TABLE holders (
        keeper TEXT NOT NULL, digest BLOB NOT NULL, cluster BLOB NOT NULL, seen_at REAL NOT NULL,
        PRIMARY KEY (keeper, digest, cluster));
    CREATE TABLE usage (
        direction TEXT NOT NULL, job TEXT NOT NULL, attempt INTEGER NOT NULL,
        key TEXT NOT NULL, org TEXT NOT NULL, cluster TEXT NOT NULL, user TEXT NOT NULL, app TEXT NOT NULL,
        ended_at REAL NOT NULL, cpu_s REAL NOT NULL, memory_mib_s REAL NOT NULL, gpu_s REAL NOT NULL,
        PRIMARY KEY (job, attempt, direction, key));
    CREATE INDEX usage_by_org ON usage (direction, key, ended_at);
    CREATE TABLE audit (
        number INTEGER PRIMARY KEY, at REAL NOT NULL, event TEXT NOT NULL, subject TEXT NOT NULL,
        detail TEXT NOT NULL, times INTEGER NOT NULL);
    CREATE INDEX audit_by_event ON audit (event, number);
    CREATE INDEX audit_refusals ON audit (subject, at) WHERE event = 'refused';
    CREATE TABLE charter (only INTEGER PRIMARY KEY CHECK (only = 0), wire BLOB NOT NULL)
    """,
    """
    CREATE TABLE withdrawals (
        keeper TEXT NOT NULL, tag BLOB NOT NULL, number INTEGER NOT NULL, PRIMARY KEY (keeper, tag));
    CREATE INDEX withdrawals_by_number ON withdrawals (keeper, number);
    CREATE TABLE copy_tags (
        content INTEGER NOT NULL, tag BLOB NOT NULL, number INTEGER NOT NULL, PRIMARY KEY (content, tag));
    ALTER TABLE permits ADD COLUMN keeper TEXT NOT NULL DEFAULT '';
    CREATE INDEX permits_by_keeper ON permits (keeper);
    CREATE INDEX results_by_job ON results (job)
    """,
    """
    CREATE TABLE removed_jobs (turn INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE);
    CREATE TABLE removed_attempts (digest BLOB PRIMARY KEY, declined INTEGER NOT NULL) WITHOUT ROWID;
    ALTER TABLE attempts ADD COLUMN written_at REAL NOT NULL DEFAULT 0;
    UPDATE attempts SET written_at = coalesce(
        (SELECT max(ended_at) FROM usage WHERE usage.job = attempts.job),
        (SELECT at FROM audit ORDER BY number DESC LIMIT 1), 0);
    CREATE INDEX attempts_settled ON attempts (written_at) WHERE settled;
    CREATE INDEX samples_by_place ON samples (batch, place);
    CREATE TABLE usage_totals (
        direction TEXT NOT NULL, key TEXT NOT NULL, hour INTEGER NOT NULL,
        org TEXT NOT NULL, cluster TEXT NOT NULL, user TEXT NOT NULL, app TEXT NOT NULL,
        ended_at REAL NOT NULL, jobs INTEGER NOT NULL, cpu_s REAL NOT NULL, memory_mib_s REAL NOT NULL,
        gpu_s REAL NOT NULL, PRIMARY KEY (direction, key, hour, org, cluster, user, app)) WITHOUT ROWID;
    ALTER TABLE attempts ADD COLUMN backend_id TEXT;
    CREATE INDEX attempts_by_backend_id ON attempts (backend_id) WHERE backend_id IS NOT NULL;
    ALTER TABLE attempts ADD COLUMN owner TEXT COLLATE NOCASE;
    ALTER TABLE attempts ADD COLUMN org TEXT COLLATE NOCASE;
    ALTER TABLE attempts ADD COLUMN app TEXT COLLATE NOCASE;
    ALTER TABLE attempts ADD COLUMN state TEXT;
    ALTER TABLE attempts ADD COLUMN barred TEXT;
    CREATE INDEX attempts_barred ON attempts (barred) WHERE barred IS NOT NULL;
    ALTER TABLE usage ADD COLUMN backend_id TEXT;
    CREATE TABLE job_summaries (
        number INTEGER PRIMARY KEY, owner TEXT NOT NULL, app TEXT NOT NULL, name TEXT NOT NULL, labels TEXT NOT NULL,
        submitted_at REAL NOT NULL,
        memory_mib INTEGER, cpu INTEGER, runtime_s INTEGER, peak_mib REAL, busy_cpus REAL, ran_s REAL);
    CREATE TABLE tes_tasks (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, user TEXT NOT NULL, name TEXT NOT NULL,
        tags TEXT NOT NULL, state TEXT NOT NULL, ended_at REAL, record BLOB NOT NULL, document BLOB NOT NULL);
    CREATE INDEX tes_tasks_by_user ON tes_tasks (user, number);
    CREATE INDEX tes_tasks_by_end ON tes_tasks (ended_at, user);
    CREATE TABLE pause (only INTEGER PRIMARY KEY CHECK (only = 0), body BLOB NOT NULL)
    """,
)
