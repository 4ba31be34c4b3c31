SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE FUNCTION public.audit_drop_before(first_kept text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET lock_timeout TO '500ms'
    SET search_path TO 'public', 'pg_temp'
    AS $$
DECLARE
    first_day TIMESTAMP := to_date(first_kept, 'YYYY-MM');
    part TEXT;
BEGIN
    IF NOT pg_has_role(session_user, current_user, 'MEMBER')
        AND NOT EXISTS (SELECT FROM audit_retention WHERE first_day <= (now() AT TIME ZONE 'UTC') - keep) THEN
        RAISE 'this role may not drop records that young: run `sandgate audit grant` again with the new retention';
    END IF;
    FOR part IN SELECT relname FROM pg_inherits JOIN pg_class ON oid = inhrelid
        WHERE inhparent IN ('audit_records'::regclass, 'audit_terms'::regclass)
            AND right(relname, 7) < to_char(first_day, 'YYYY_MM')
        ORDER BY relname
    LOOP
        EXECUTE format('DROP TABLE %I', part);
    END LOOP;
    DELETE FROM audit_checkpoints WHERE month < to_char(first_day, 'YYYY-MM') AND chain <> 'retention';
END $$;
CREATE FUNCTION public.audit_open_month(month text) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'public', 'pg_temp'
    AS $$
DECLARE
    first_day TIMESTAMP := to_date(month, 'YYYY-MM');
    whole TEXT;
    part TEXT;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('audit_open_month'));
    FOREACH whole IN ARRAY ARRAY['audit_records', 'audit_terms'] LOOP
        part := whole || to_char(first_day, '_YYYY_MM');
        CONTINUE WHEN EXISTS (SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = part);
        -- Attaching waits for no reader, as PARTITION OF would.
        EXECUTE format('CREATE TABLE %I (LIKE %I INCLUDING COMPRESSION)', part, whole);
        EXECUTE format('ALTER TABLE %I ATTACH PARTITION %I FOR VALUES FROM (%L) TO (%L)', whole, part,
            (extract(epoch FROM first_day) * 1000000)::bigint,
            (extract(epoch FROM first_day + interval '1 month') * 1000000)::bigint);
    END LOOP;
END $$;
CREATE FUNCTION public.notify_registry() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
BEGIN
    NOTIFY sandgate_registry;
    RETURN NULL;
END $$;
CREATE FUNCTION public.sandgate_grant(gateway text, keep interval) RETURNS void
    LANGUAGE plpgsql
    AS $_$
DECLARE
    name TEXT;
BEGIN
    IF pg_has_role(gateway, (SELECT relowner FROM pg_class WHERE oid = 'audit_records'::regclass), 'MEMBER') THEN
        RAISE '% owns the audit tables or is a superuser, so it cannot be limited', gateway;
    END IF;
    EXECUTE format('GRANT USAGE ON SCHEMA %I TO %I', current_schema(), gateway);
    FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = current_schema() AND tableowner = current_user LOOP
        EXECUTE format('REVOKE ALL ON %I FROM %I', name, gateway);
        EXECUTE format('GRANT %s ON %I TO %I', CASE
            WHEN name IN ('audit_records', 'audit_terms', 'audit_checkpoints') THEN 'SELECT, INSERT'
            WHEN name = 'policy_versions' THEN 'SELECT, INSERT, UPDATE (serial)'
            WHEN name LIKE 'audit%' OR name = '_sqlx_migrations' THEN 'SELECT'
            ELSE 'SELECT, INSERT, UPDATE, DELETE' END, name, gateway);
    END LOOP;
    EXECUTE format('GRANT EXECUTE ON FUNCTION audit_open_month, audit_drop_before TO %I', gateway);
    DELETE FROM audit_retention;
    INSERT INTO audit_retention SELECT $2 WHERE $2 IS NOT NULL;
END $_$;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public._sqlx_migrations (
    version bigint NOT NULL,
    description text NOT NULL,
    installed_on timestamp with time zone DEFAULT now() NOT NULL,
    success boolean NOT NULL,
    checksum bytea NOT NULL,
    execution_time bigint NOT NULL
);
CREATE TABLE public.agents (
    id text NOT NULL,
    status text NOT NULL,
    profile text NOT NULL,
    last_seen bigint,
    revision bigint NOT NULL,
    changed_at bigint NOT NULL
);
CREATE TABLE public.approvals (
    id text NOT NULL COLLATE pg_catalog."C",
    agent text NOT NULL,
    fingerprint text NOT NULL,
    status text NOT NULL,
    expires bigint NOT NULL,
    request text NOT NULL,
    answer text
);
CREATE TABLE public.audit_checkpoints (
    chain text NOT NULL COLLATE pg_catalog."C",
    month text NOT NULL COLLATE pg_catalog."C",
    seq bigint NOT NULL,
    hash text NOT NULL,
    "time" text NOT NULL,
    key text NOT NULL,
    signature text NOT NULL
);
CREATE TABLE public.audit_records (
    chain text NOT NULL COLLATE pg_catalog."C",
    seq bigint NOT NULL,
    "time" bigint NOT NULL,
    kind text NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    agent text COLLATE pg_catalog."C",
    provider text,
    sandbox text COLLATE pg_catalog."C",
    action text,
    decision text,
    terms text COLLATE pg_catalog."C",
    body text NOT NULL,
    hash bytea NOT NULL,
    tag bytea NOT NULL
)
PARTITION BY RANGE ("time");
ALTER TABLE ONLY public.audit_records ALTER COLUMN body SET COMPRESSION lz4;
CREATE TABLE public.audit_records_2026_12 (
    chain text NOT NULL COLLATE pg_catalog."C",
    seq bigint NOT NULL,
    "time" bigint NOT NULL,
    kind text NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    agent text COLLATE pg_catalog."C",
    provider text,
    sandbox text COLLATE pg_catalog."C",
    action text,
    decision text,
    terms text COLLATE pg_catalog."C",
    body text NOT NULL,
    hash bytea NOT NULL,
    tag bytea NOT NULL
);
ALTER TABLE ONLY public.audit_records_2026_12 ALTER COLUMN body SET COMPRESSION lz4;
CREATE TABLE public.audit_retention (
    keep interval NOT NULL
);
CREATE TABLE public.audit_terms (
    term text NOT NULL COLLATE pg_catalog."C",
    "time" bigint NOT NULL
)
PARTITION BY RANGE ("time");
CREATE TABLE public.audit_terms_2026_12 (
    term text NOT NULL COLLATE pg_catalog."C",
    "time" bigint NOT NULL
);
CREATE TABLE public.chain_progress (
    chain text NOT NULL COLLATE pg_catalog."C",
    month text NOT NULL COLLATE pg_catalog."C",
    alive_until bigint NOT NULL,
    forwarded bigint DEFAULT 0 NOT NULL,
    leased_until bigint DEFAULT 0 NOT NULL
);
CREATE TABLE public.notes (
    provider text NOT NULL,
    name text NOT NULL,
    owner text NOT NULL,
    value text NOT NULL
);
CREATE TABLE public.policy_versions (
    version text NOT NULL,
    sources text NOT NULL,
    serial bigint,
    loaded_at bigint NOT NULL
);
CREATE TABLE public.sandboxes (
    provider text NOT NULL,
    id text NOT NULL,
    owner text NOT NULL,
    ended boolean NOT NULL,
    details text NOT NULL,
    sealed bytea NOT NULL,
    revision bigint NOT NULL,
    changed_at bigint NOT NULL
);
CREATE TABLE public.usage (
    id text NOT NULL,
    pool text NOT NULL,
    provider text NOT NULL,
    sandbox text,
    live boolean NOT NULL,
    cpus bigint NOT NULL,
    memory_mib bigint NOT NULL,
    gpus bigint NOT NULL,
    hourly double precision NOT NULL,
    started bigint NOT NULL,
    ends bigint NOT NULL
);
CREATE TABLE public.usage_turn (
    turn bigint NOT NULL
);
ALTER TABLE ONLY public.audit_records ATTACH PARTITION public.audit_records_2026_12 FOR VALUES FROM ('1796083200000000') TO ('1798761600000000');
ALTER TABLE ONLY public.audit_terms ATTACH PARTITION public.audit_terms_2026_12 FOR VALUES FROM ('1796083200000000') TO ('1798761600000000');
INSERT INTO public._sqlx_migrations VALUES (1, 'initial', '2026-12-25 14:05:44.673725+00', true, '\xe99e664d38a70c6d52a7adde49cb85ab120f212b672ae531ee34dd465ec3cdfc64d42f1d0e1c8ab97002b25766f78ecc', 79047273);
INSERT INTO public._sqlx_migrations VALUES (2, 'usage', '2026-12-25 14:05:44.756652+00', true, '\x383f44a80680a92380adbfed5093aa6e706fa52e490efacc5e97a202007a6a26312b181fd70a6e7518a9fce81352f4f3', 25953075);
INSERT INTO public.agents VALUES ('spiffe://corp.test/coder', 'active', '{"owner":"platform","purpose":"tests","version":"","groups":[],"risk":"medium","tags":{},"expires":null,"templates":[],"tools":[],"mcp_servers":[]}', NULL, 1, 1798207544970230);
INSERT INTO public.approvals VALUES ('01a2ad85-b1a4-73bc-bcec-90c06e8f7c0e', 'spiffe://corp.test/coder', '8fd8cca2838fb722c027ae6542faf2c784bbf99e8abfd62cc319d04590984ab2', 'pending', 1798211149860086, '{"created":"2026-12-25T14:05:49.857864497Z","person":null,"provider":"e2b","sandbox":"i6ie634fe56li50uh0slu","action":"exec","summary":"deploy","context":["variables: STAGE"],"reason":"exec `deploy` needs the approval of ops under rule ask-deploy","policies":["ask-deploy"],"approvers":["ops"],"similar":["running deploy"]}', NULL);
INSERT INTO public.audit_checkpoints VALUES ('01a2ad85-9e3d-758e-a786-3514e05f0f2f', '2026-12', 0, '0000000000000000000000000000000000000000000000000000000000000000', '2026-12-25T14:05:44Z', '263b2c76b82d9b7843653151fc1060c95638ae2ca3ec86bbc23457d8ea3e5e83', 'cd58a3e5d26f5185dd140daec1c8f7269c9d065ab7d46676bc0650ba854af38a49dca48edf7a6f18c3c0c4bfdfe5fa0604e6f3c098de4c9d618a132b7055ad0b');
INSERT INTO public.audit_checkpoints VALUES ('01a2ad85-9e3d-758e-a786-3514e05f0f2f', '2026-12', 2, 'a1ed9be4cd1582956c4f4199557b8e0305a84b2119dfe448ad5cea11ee018a84', '2026-12-25T14:05:44Z', '263b2c76b82d9b7843653151fc1060c95638ae2ca3ec86bbc23457d8ea3e5e83', 'fa3a2456fdba239885e65bfe8051959cd7d040e5f86884b2c3e1bec81ac53bf5b9cbd6434d96bbfc5ea3410df508bc37334dfe8fa809518405af8592beacdb09');
INSERT INTO public.audit_checkpoints VALUES ('01a2ad85-9f66-777e-92ee-e6ebc36cfaff', '2026-12', 0, '0000000000000000000000000000000000000000000000000000000000000000', '2026-12-25T14:05:45Z', '263b2c76b82d9b7843653151fc1060c95638ae2ca3ec86bbc23457d8ea3e5e83', 'b7c91bd3e438f2e91a260c2a043b9d74bea02852b68ccf73b3058a1cfe8c6dbeeeb6de430376da5b4356f2767818b0d5ba43e8873ad2e64773c9d2046d75d70a');
INSERT INTO public.audit_checkpoints VALUES ('01a2ad85-9f66-777e-92ee-e6ebc36cfaff', '2026-12', 2, 'f6b0a784a1bd7701366dbb2585636270222cbef945ac5ef0ceb55465b3012271', '2026-12-25T14:05:45Z', '263b2c76b82d9b7843653151fc1060c95638ae2ca3ec86bbc23457d8ea3e5e83', '7799cd7a5d854d8f78129c6197a71c339bd751c3765f992504a40f723dce71c179f5efa5cb84f6aa37545f629ef6a53fc6b7e938558db7021c6a877564abbd07');
INSERT INTO public.audit_checkpoints VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', '2026-12', 0, '0000000000000000000000000000000000000000000000000000000000000000', '2026-12-25T14:05:49Z', '263b2c76b82d9b7843653151fc1060c95638ae2ca3ec86bbc23457d8ea3e5e83', 'af5fc6dba3acf5afd48201613604dc4b11e1b6d1cbc2a2058a746e0aa8c6df31b81131f0ddfbc1488842b7159b9be9dda6f73ea25fa3afbaa9aa96bdb919030f');
INSERT INTO public.audit_checkpoints VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', '2026-12', 1, '7a2b5ceac9c7b7134c3c46469a674dafbf47a8e1400c3e5789b9effe3cab4f9b', '2026-12-25T14:05:49Z', '263b2c76b82d9b7843653151fc1060c95638ae2ca3ec86bbc23457d8ea3e5e83', '0f30b9b1438c96ae4007194fa4f2f8701443389eadb11c37b50ddf431b4da67298b03acb7d3768cb393e1f0748ae43e91967d4e83c6862f957528e7c7d1a5f0b');
INSERT INTO public.audit_checkpoints VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', '2026-12', 12, '976571752066ae056cf58666e4d4174bf181742ca2616d4f5ea4c68acdfca6ab', '2026-12-25T14:05:50Z', '263b2c76b82d9b7843653151fc1060c95638ae2ca3ec86bbc23457d8ea3e5e83', 'f9523c28f3f368ab00263e5348d0cf9e57a6191c6aa92bee3fdab59d9cbb4daae7394a367915e14772419a490695e2f0fb65ae969c8f43bda8b769e43ef4dd0e');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-9e3d-758e-a786-3514e05f0f2f', 1, 1798207544888022, 'decision', '01a2ad85-9e37-70db-8e27-38cac838e6c2', 'spiffe://corp.test/coder', 'sandgate', NULL, 'registerAgent', 'allow', 'provider:sandgate
person:local:0
action:registerAgent', '{"kind":"decision","id":"01a2ad85-9e37-70db-8e27-38cac838e6c2","time":"2026-12-25T14:05:44.888022532Z","agent":"spiffe://corp.test/coder","person":"local:0","provider":"sandgate","sandbox":null,"action":"registerAgent","summary":"{\"owner\":\"platform\",\"purpose\":\"tests\",\"version\":\"\",\"groups\":[],\"risk\":\"medium\",\"tags\":{},\"expires\":null,\"templates\":[],\"tools\":[],\"mcp_servers\":[]}","decision":"allow","policies":[],"policy_version":""}', '\x5ecd497bab82f0e25be54d383511aebfe009aee321ff66fc75ddb7099e1a6569', '\x26df4c140e929f9274f920d91b650218');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-9e3d-758e-a786-3514e05f0f2f', 2, 1798207544972797, 'outcome', '01a2ad85-9e37-70db-8e27-38cac838e6c2', NULL, NULL, NULL, NULL, NULL, NULL, '{"kind":"outcome","id":"01a2ad85-9e37-70db-8e27-38cac838e6c2","time":"2026-12-25T14:05:44.972797004Z","status":200,"exit_code":null,"duration_ms":84,"bytes_sent":0,"bytes_received":0}', '\xa1ed9be4cd1582956c4f4199557b8e0305a84b2119dfe448ad5cea11ee018a84', '\xeb70a2b7921cad6d5b787363c36609d0');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-9f66-777e-92ee-e6ebc36cfaff', 1, 1798207545190100, 'decision', '01a2ad85-9f66-777e-92ee-e6ea94089333', 'spiffe://corp.test/coder', 'sandgate', NULL, 'issueToken', 'allow', 'provider:sandgate
person:local:0
action:issueToken', '{"kind":"decision","id":"01a2ad85-9f66-777e-92ee-e6ea94089333","time":"2026-12-25T14:05:45.190100839Z","agent":"spiffe://corp.test/coder","person":"local:0","provider":"sandgate","sandbox":null,"action":"issueToken","summary":"for 1h","decision":"allow","policies":[],"policy_version":""}', '\x12a0d16f3580950522ca334bde82e0cd3aad1c98b9913a340367b28de9975a2a', '\xd6d6f0bbc56ea9f33be52a8999fe7f08');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-9f66-777e-92ee-e6ebc36cfaff', 2, 1798207545306206, 'outcome', '01a2ad85-9f66-777e-92ee-e6ea94089333', NULL, NULL, NULL, NULL, NULL, NULL, '{"kind":"outcome","id":"01a2ad85-9f66-777e-92ee-e6ea94089333","time":"2026-12-25T14:05:45.306206338Z","status":200,"exit_code":null,"duration_ms":116,"bytes_sent":0,"bytes_received":0}', '\xf6b0a784a1bd7701366dbb2585636270222cbef945ac5ef0ceb55465b3012271', '\xa584913e27ab486a21a971c893e8f58a');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', 1, 1798207549364846, 'decision', '01a2ad85-afb4-77cd-8416-d01ca16e9c48', 'spiffe://corp.test/coder', 'e2b', NULL, 'createSandbox', 'allow', 'provider:e2b
rule:create-sandbox
action:createSandbox', '{"kind":"decision","id":"01a2ad85-afb4-77cd-8416-d01ca16e9c48","time":"2026-12-25T14:05:49.364846353Z","agent":"spiffe://corp.test/coder","provider":"e2b","sandbox":null,"action":"createSandbox","summary":"base","decision":"allow","policies":["create-sandbox"],"policy_version":"f55e4ade7b39f39d8b94b6c5b7575a901fd66964df0aa047baa60c03a6b1757b","network":{"allowOut":[],"denyOut":["0.0.0.0/0"]},"question":{"agent":{"id":"spiffe://corp.test/coder","owner":"platform","groups":[],"risk":"medium","tags":{}},"provider":"e2b","account":"e2b","sandbox":null,"operations":[{"kind":"createSandbox","template":"base","template_owner":null,"ttl_seconds":300,"cpus":null,"memory_mib":null,"gpu":null,"region":null,"env_names":["STAGE"],"wants_internet":false}],"now":"2026-12-25T14:05:49.356678446Z","source_ip":"127.0.0.1","auth":"jwt","approved":false}}', '\x7a2b5ceac9c7b7134c3c46469a674dafbf47a8e1400c3e5789b9effe3cab4f9b', '\x816c91f6edff8d291ae8ef12571b34f2');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', 2, 1798207549789107, 'outcome', '01a2ad85-afb4-77cd-8416-d01ca16e9c48', NULL, NULL, 'i6ie634fe56li50uh0slu', NULL, NULL, NULL, '{"kind":"outcome","id":"01a2ad85-afb4-77cd-8416-d01ca16e9c48","time":"2026-12-25T14:05:49.789107944Z","status":201,"exit_code":null,"duration_ms":420,"bytes_sent":147,"bytes_received":291,"sandbox":"i6ie634fe56li50uh0slu"}', '\xd57baa83409dfb8c7612e1ce7500642b48fb47b44f51170256b621369f9aca79', '\x502f0b6663c5b9dea7d958620f202abf');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', 3, 1798207549801960, 'decision', '01a2ad85-b169-7292-9698-d10d9d4e30a9', 'spiffe://corp.test/coder', 'e2b', 'i6ie634fe56li50uh0slu', 'exec', 'allow', 'provider:e2b
rule:own-sandbox', '{"kind":"decision","id":"01a2ad85-b169-7292-9698-d10d9d4e30a9","time":"2026-12-25T14:05:49.801960544Z","agent":"spiffe://corp.test/coder","provider":"e2b","sandbox":"i6ie634fe56li50uh0slu","action":"exec","summary":"echo hello","decision":"allow","policies":["own-sandbox"],"policy_version":"f55e4ade7b39f39d8b94b6c5b7575a901fd66964df0aa047baa60c03a6b1757b","question":{"agent":{"id":"spiffe://corp.test/coder","owner":"platform","groups":[],"risk":"medium","tags":{}},"provider":"e2b","account":"e2b","sandbox":{"id":"i6ie634fe56li50uh0slu","owner":"spiffe://corp.test/coder","template":"base","tags":{"job":"1"},"home":"/home/user"},"operations":[{"kind":"exec","command":{"line":"echo hello"},"user":null,"cwd":null,"env":{"STAGE":"REDACTED"},"interactive":false}],"now":"2026-12-25T14:05:49.800935020Z","source_ip":"127.0.0.1","auth":"stand-in","approved":false}}', '\xe1bce22322d719ca60788c4099d4c590efbe2d71a4e3552449fa3ec294cf2e29', '\xa97ab37d09214f75eeb3bb01525e113b');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', 4, 1798207549831138, 'outcome', '01a2ad85-b169-7292-9698-d10d9d4e30a9', NULL, NULL, NULL, NULL, NULL, NULL, '{"kind":"outcome","id":"01a2ad85-b169-7292-9698-d10d9d4e30a9","time":"2026-12-25T14:05:49.831138066Z","status":200,"exit_code":0,"duration_ms":28,"bytes_sent":92,"bytes_received":149}', '\x33842d6b58c0bffca3b00355bfeb95ddf34aec7cda494672acae97923dd95a5c', '\x41ccba33712a7c09edea3edcc05d8f63');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', 5, 1798207549838372, 'decision', '01a2ad85-b18e-720d-a91b-5bfa48beb93b', 'spiffe://corp.test/coder', 'e2b', 'i6ie634fe56li50uh0slu', 'exec', 'deny', 'provider:e2b
rule:credential-files', '{"kind":"decision","id":"01a2ad85-b18e-720d-a91b-5bfa48beb93b","time":"2026-12-25T14:05:49.838372526Z","agent":"spiffe://corp.test/coder","provider":"e2b","sandbox":"i6ie634fe56li50uh0slu","action":"exec","summary":"cat ~/.ssh/id_rsa","decision":"deny","policies":["credential-files"],"policy_version":"f55e4ade7b39f39d8b94b6c5b7575a901fd66964df0aa047baa60c03a6b1757b","reason":"readFile `/home/user/.ssh/id_rsa` is refused by rule credential-files: that file holds credentials","question":{"agent":{"id":"spiffe://corp.test/coder","owner":"platform","groups":[],"risk":"medium","tags":{}},"provider":"e2b","account":"e2b","sandbox":{"id":"i6ie634fe56li50uh0slu","owner":"spiffe://corp.test/coder","template":"base","tags":{"job":"1"},"home":"/home/user"},"operations":[{"kind":"exec","command":{"line":"cat ~/.ssh/id_rsa"},"user":null,"cwd":null,"env":{"STAGE":"REDACTED"},"interactive":false}],"now":"2026-12-25T14:05:49.836029289Z","source_ip":"127.0.0.1","auth":"stand-in","approved":false}}', '\x35c5f44ea2c245c025d131a5e24b33d2646170d6d8a496333f724757e343d13a', '\xfd17e531046a5f2261dd8686acc944c5');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', 6, 1798207549872670, 'decision', '01a2ad85-b1b0-746c-bbe7-a6a448a7ecb2', 'spiffe://corp.test/coder', 'sandgate', 'i6ie634fe56li50uh0slu', 'requestApproval', 'allow', 'provider:sandgate
action:requestApproval', '{"kind":"decision","id":"01a2ad85-b1b0-746c-bbe7-a6a448a7ecb2","time":"2026-12-25T14:05:49.872670734Z","agent":"spiffe://corp.test/coder","provider":"sandgate","sandbox":"i6ie634fe56li50uh0slu","action":"requestApproval","summary":"deploy","decision":"allow","policies":[],"policy_version":"","approval":{"id":"01a2ad85-b1a4-73bc-bcec-90c06e8f7c0e"}}', '\xcae9645c0e85857b5b94bb727b030ea13cb7655987b68b192fe8f7f81e8329bb', '\x10d145c9ee62b0f678cdce4f8fd25a39');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', 7, 1798207549872906, 'outcome', '01a2ad85-b1b0-746c-bbe7-a6a448a7ecb2', NULL, NULL, NULL, NULL, NULL, NULL, '{"kind":"outcome","id":"01a2ad85-b1b0-746c-bbe7-a6a448a7ecb2","time":"2026-12-25T14:05:49.872906254Z","status":null,"exit_code":null,"duration_ms":0,"bytes_sent":0,"bytes_received":0}', '\x5eace54e97765adbdbc59b9bbbfa6dae103dd3135de8b8e8d6b5386baacb5e18', '\xe1b4eb03eaf5de06c72268c47b129d1f');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', 8, 1798207549873115, 'decision', '01a2ad85-b1b1-72a1-81f1-06b60f3d729c', 'spiffe://corp.test/coder', 'e2b', 'i6ie634fe56li50uh0slu', 'exec', 'ask', 'provider:e2b
rule:ask-deploy', '{"kind":"decision","id":"01a2ad85-b1b1-72a1-81f1-06b60f3d729c","time":"2026-12-25T14:05:49.873115189Z","agent":"spiffe://corp.test/coder","provider":"e2b","sandbox":"i6ie634fe56li50uh0slu","action":"exec","summary":"deploy","decision":"ask","policies":["ask-deploy"],"policy_version":"f55e4ade7b39f39d8b94b6c5b7575a901fd66964df0aa047baa60c03a6b1757b","reason":"exec `deploy` needs the approval of ops under rule ask-deploy","approval":{"id":"01a2ad85-b1a4-73bc-bcec-90c06e8f7c0e"},"question":{"agent":{"id":"spiffe://corp.test/coder","owner":"platform","groups":[],"risk":"medium","tags":{}},"provider":"e2b","account":"e2b","sandbox":{"id":"i6ie634fe56li50uh0slu","owner":"spiffe://corp.test/coder","template":"base","tags":{"job":"1"},"home":"/home/user"},"operations":[{"kind":"exec","command":{"line":"deploy"},"user":null,"cwd":null,"env":{"STAGE":"REDACTED"},"interactive":false}],"now":"2026-12-25T14:05:49.856126140Z","source_ip":"127.0.0.1","auth":"stand-in","approved":false}}', '\x6c01f7e04dd2c73d8385ca993e708956fe4de18aaa96f7c644b17424f64a93c9', '\x140f004bbff1d0931e91ba0c8891773a');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', 9, 1798207549886901, 'decision', '01a2ad85-b1be-7378-976c-56bbee981144', 'spiffe://corp.test/coder', 'e2b', 'i6ie634fe56li50uh0slu', 'exec', 'allow', 'provider:e2b
rule:own-sandbox', '{"kind":"decision","id":"01a2ad85-b1be-7378-976c-56bbee981144","time":"2026-12-25T14:05:49.886901756Z","agent":"spiffe://corp.test/coder","provider":"e2b","sandbox":"i6ie634fe56li50uh0slu","action":"exec","summary":"/bin/bash -i -l","decision":"allow","policies":["own-sandbox"],"policy_version":"f55e4ade7b39f39d8b94b6c5b7575a901fd66964df0aa047baa60c03a6b1757b","question":{"agent":{"id":"spiffe://corp.test/coder","owner":"platform","groups":[],"risk":"medium","tags":{}},"provider":"e2b","account":"e2b","sandbox":{"id":"i6ie634fe56li50uh0slu","owner":"spiffe://corp.test/coder","template":"base","tags":{"job":"1"},"home":"/home/user"},"operations":[{"kind":"exec","command":{"argv":["/bin/bash","-i","-l"]},"user":null,"cwd":null,"env":{"LANG":"REDACTED","LC_ALL":"REDACTED","STAGE":"REDACTED","TERM":"REDACTED"},"interactive":true}],"now":"2026-12-25T14:05:49.885961106Z","source_ip":"127.0.0.1","auth":"stand-in","approved":false}}', '\x12e65a77ec5219948f707d5977247bdc8698a0d817f0d6818e67652270fec654', '\x516ec0a572c579b501af9c95eefdf510');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', 10, 1798207549945353, 'decision', '01a2ad85-b1f9-76fa-87c0-242f379f5541', 'spiffe://corp.test/coder', 'e2b', 'i6ie634fe56li50uh0slu', 'sendInput', 'allow', 'provider:e2b
rule:own-sandbox
action:sendInput', '{"kind":"decision","id":"01a2ad85-b1f9-76fa-87c0-242f379f5541","time":"2026-12-25T14:05:49.945353491Z","agent":"spiffe://corp.test/coder","provider":"e2b","sandbox":"i6ie634fe56li50uh0slu","action":"sendInput","summary":"9 bytes","decision":"allow","policies":["own-sandbox"],"policy_version":"f55e4ade7b39f39d8b94b6c5b7575a901fd66964df0aa047baa60c03a6b1757b","question":{"agent":{"id":"spiffe://corp.test/coder","owner":"platform","groups":[],"risk":"medium","tags":{}},"provider":"e2b","account":"e2b","sandbox":{"id":"i6ie634fe56li50uh0slu","owner":"spiffe://corp.test/coder","template":"base","tags":{"job":"1"},"home":"/home/user"},"operations":[{"kind":"sendInput","bytes":9}],"now":"2026-12-25T14:05:49.929401085Z","source_ip":"127.0.0.1","auth":"stand-in","approved":false}}', '\x2e2d8e26aa8947047001aa759323385c1ff27b2f82b51c59395601ae184736c4', '\x12fc30300c51ca3c970086a83c1421c1');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', 11, 1798207549952900, 'outcome', '01a2ad85-b1f9-76fa-87c0-242f379f5541', NULL, NULL, NULL, NULL, NULL, NULL, '{"kind":"outcome","id":"01a2ad85-b1f9-76fa-87c0-242f379f5541","time":"2026-12-25T14:05:49.952900613Z","status":200,"exit_code":null,"duration_ms":7,"bytes_sent":52,"bytes_received":2}', '\x3f87a7efdb22ddd40a57057bc5520503ae88d0d38c93620f6e2978bccb2df3fd', '\xe41b1ce6ccb5206acdc3ba6129f96dd1');
INSERT INTO public.audit_records_2026_12 VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', 12, 1798207549960536, 'outcome', '01a2ad85-b1be-7378-976c-56bbee981144', NULL, NULL, NULL, NULL, NULL, NULL, '{"kind":"outcome","id":"01a2ad85-b1be-7378-976c-56bbee981144","time":"2026-12-25T14:05:49.960536083Z","status":200,"exit_code":null,"duration_ms":72,"bytes_sent":161,"bytes_received":138,"error":"the agent disconnected"}', '\x976571752066ae056cf58666e4d4174bf181742ca2616d4f5ea4c68acdfca6ab', '\xe9a2d180d86385cddd4c06432c988fcd');
INSERT INTO public.audit_terms_2026_12 VALUES ('person:local:0', 1798207544880000);
INSERT INTO public.audit_terms_2026_12 VALUES ('provider:sandgate', 1798207544880000);
INSERT INTO public.audit_terms_2026_12 VALUES ('action:registerAgent', 1798207544880000);
INSERT INTO public.audit_terms_2026_12 VALUES ('provider:sandgate', 1798207545190000);
INSERT INTO public.audit_terms_2026_12 VALUES ('action:issueToken', 1798207545190000);
INSERT INTO public.audit_terms_2026_12 VALUES ('person:local:0', 1798207545190000);
INSERT INTO public.audit_terms_2026_12 VALUES ('action:createSandbox', 1798207549360000);
INSERT INTO public.audit_terms_2026_12 VALUES ('rule:create-sandbox', 1798207549360000);
INSERT INTO public.audit_terms_2026_12 VALUES ('provider:e2b', 1798207549360000);
INSERT INTO public.audit_terms_2026_12 VALUES ('rule:own-sandbox', 1798207549800000);
INSERT INTO public.audit_terms_2026_12 VALUES ('provider:e2b', 1798207549800000);
INSERT INTO public.audit_terms_2026_12 VALUES ('provider:e2b', 1798207549830000);
INSERT INTO public.audit_terms_2026_12 VALUES ('rule:credential-files', 1798207549830000);
INSERT INTO public.audit_terms_2026_12 VALUES ('provider:sandgate', 1798207549870000);
INSERT INTO public.audit_terms_2026_12 VALUES ('action:requestApproval', 1798207549870000);
INSERT INTO public.audit_terms_2026_12 VALUES ('provider:e2b', 1798207549870000);
INSERT INTO public.audit_terms_2026_12 VALUES ('rule:ask-deploy', 1798207549870000);
INSERT INTO public.audit_terms_2026_12 VALUES ('provider:e2b', 1798207549880000);
INSERT INTO public.audit_terms_2026_12 VALUES ('rule:own-sandbox', 1798207549880000);
INSERT INTO public.audit_terms_2026_12 VALUES ('rule:own-sandbox', 1798207549940000);
INSERT INTO public.audit_terms_2026_12 VALUES ('provider:e2b', 1798207549940000);
INSERT INTO public.audit_terms_2026_12 VALUES ('action:sendInput', 1798207549940000);
INSERT INTO public.chain_progress VALUES ('01a2ad85-9e3d-758e-a786-3514e05f0f2f', '2026-12', 1798207553953669, 0, 0);
INSERT INTO public.chain_progress VALUES ('01a2ad85-9f66-777e-92ee-e6ebc36cfaff', '2026-12', 1798207554210069, 0, 0);
INSERT INTO public.chain_progress VALUES ('01a2ad85-afb8-71b5-9cc8-f51c87b9bf28', '2026-12', 1798207563743352, 0, 0);
INSERT INTO public.policy_versions VALUES ('f55e4ade7b39f39d8b94b6c5b7575a901fd66964df0aa047baa60c03a6b1757b', '{"files":{"builtin:allowlists.toml":"# Ready-made lists. None is granted until a rule names it. They have no ports, so any provider''s firewall can hold them.\n\n[pypi]\nhosts = [\"pypi.org\", \"files.pythonhosted.org\"]\n\n[npm]\nhosts = [\"registry.npmjs.org\", \"registry.yarnpkg.com\"]\n\n[crates]\nhosts = [\"crates.io\", \"index.crates.io\", \"static.crates.io\"]\n\n[go]\nhosts = [\"proxy.golang.org\", \"sum.golang.org\"]\n\n[maven]\nhosts = [\"repo.maven.apache.org\", \"repo1.maven.org\", \"plugins.gradle.org\", \"plugins-artifacts.gradle.org\"]\n\n[rubygems]\nhosts = [\"rubygems.org\", \"index.rubygems.org\"]\n\n[nuget]\nhosts = [\"api.nuget.org\"]\n\n[conda]\nhosts = [\"conda.anaconda.org\", \"repo.anaconda.com\"]\n\n[debian]\nhosts = [\"deb.debian.org\", \"security.debian.org\"]\n\n[ubuntu]\nhosts = [\"archive.ubuntu.com\", \"*.archive.ubuntu.com\", \"security.ubuntu.com\", \"ports.ubuntu.com\"]\n\n[alpine]\nhosts = [\"dl-cdn.alpinelinux.org\"]\n\n[github]\nhosts = [\n  \"github.com\",\n  \"api.github.com\",\n  \"codeload.github.com\",\n  \"raw.githubusercontent.com\",\n  \"objects.githubusercontent.com\",\n  \"release-assets.githubusercontent.com\",\n]\n\n[gitlab]\nhosts = [\"gitlab.com\"]\n\n[bitbucket]\nhosts = [\"bitbucket.org\", \"api.bitbucket.org\"]\n\n# What the sensitive-data pack lets a marked sandbox reach. Define a list of this name to fill it.\n[trusted]\nhosts = []\n","builtin:baseline.cedar":"// Ordinary work in the agent''s own sandboxes. It permits no network access, no account-level call, and nothing on\n// another agent''s sandbox or snapshot.\n\n@id(\"create-sandbox\")\npermit (principal, action == Action::\"createSandbox\", resource)\nunless { resource has owner && resource.owner != principal };\n\n@id(\"own-sandbox\")\npermit (\n  principal,\n  action in [\n    Action::\"exec\", Action::\"runCode\", Action::\"sendInput\",\n    Action::\"readFile\", Action::\"writeFile\", Action::\"deleteFile\", Action::\"listFiles\",\n    Action::\"exposePort\", Action::\"snapshot\", Action::\"manageSandbox\", Action::\"deleteSandbox\", Action::\"inspect\"\n  ],\n  resource\n)\nwhen { resource.owner == principal };\n\n// In a command, localhost is the sandbox itself. At the egress proxy it would be the gateway.\n@id(\"own-loopback\")\npermit (principal, action == Action::\"connect\", resource)\nwhen {\n  context.stage == \"command\" &&\n  resource in [Host::\"localhost\", Host::\"127.0.0.1\", Host::\"0.0.0.0\", Host::\"::1\"]\n};\n\n// A tunnel or a signed or public link carries traffic that is not recorded, and suspending the agent does not close it.\n@id(\"direct-link\")\n@reason(\"it would open a way into the sandbox that leads around the gateway\")\n@advice(\"Reach the port through the gateway where the provider allows it, or ask for this agent to join the group port-publishers.\")\nforbid (principal, action == Action::\"manageSandbox\", resource)\nwhen { context.verb == \"publish-port\" }\nunless { principal in Group::\"port-publishers\" };\n","builtin:credential-files.cedar":"// The files where common tools keep keys, tokens and passwords.\n\n@id(\"credential-files\")\n@reason(\"that file holds credentials\")\n@advice(\"Do the task without the credential, or ask for it to be injected at the egress proxy.\")\nforbid (principal, action in [Action::\"readFile\", Action::\"writeFile\", Action::\"deleteFile\"], resource)\nwhen {\n  context.path like \"*/.ssh/*\" || context.path like \"*/.gnupg/*\" || context.path like \"*/.aws/*\" ||\n  context.path like \"*/.azure/*\" || context.path like \"*/.config/gcloud/*\" || context.path like \"*/.config/gh/*\" ||\n  context.path like \"*/.kube/*\" || context.path like \"*/.docker/config.json\" ||\n  context.path like \"*/.netrc\" || context.path like \"*/.git-credentials\" || context.path like \"*/.pgpass\" ||\n  context.path like \"*/.pypirc\" || context.path like \"*/.vault-token\" || context.path like \"*/.cargo/credentials*\" ||\n  context.path like \"*/.terraform.d/credentials*\" ||\n  // A project''s own .npmrc holds settings; the one in a home directory holds tokens.\n  (context.path like \"/home/*/.npmrc\" && !(context.path like \"/home/*/*/.npmrc\")) ||\n  context.path like \"/run/secrets/*\" || context.path like \"/var/run/secrets/*\" ||\n  context.path like \"/etc/ssh/ssh_host_*_key\" || context.path like \"/proc/*/environ\" ||\n  [\"/etc/shadow\", \"/etc/shadow-\", \"/etc/gshadow\", \"/etc/gshadow-\", \"/root/.npmrc\"].contains(context.path)\n}\nunless { context.path like \"*/.ssh/known_hosts\" || (context.path like \"*/.ssh/*.pub\" && !context.computed) };\n","builtin:destructive-commands.cedar":"// Commands that wreck the sandbox or a whole home directory. Deleting a project''s own files stays allowed.\n\n@id(\"delete-system\")\n@reason(\"it deletes the root or a system directory\")\n@advice(\"Delete only what you made, by its own path.\")\nforbid (principal, action == Action::\"deleteFile\", resource)\nwhen {\n  [\n    \"/\", \"/*\", \"/bin\", \"/bin/*\", \"/boot\", \"/boot/*\", \"/dev\", \"/dev/*\", \"/etc\", \"/etc/*\", \"/lib\", \"/lib/*\", \"/lib64\",\n    \"/lib64/*\", \"/opt\", \"/sbin\", \"/sbin/*\", \"/usr\", \"/usr/*\", \"/usr/bin\", \"/usr/bin/*\", \"/usr/lib\", \"/usr/lib/*\",\n    \"/usr/sbin\", \"/usr/sbin/*\", \"/var\", \"/var/*\", \"/etc/passwd\", \"/etc/group\"\n  ].contains(context.path)\n};\n\n@id(\"delete-home\")\n@reason(\"it deletes a whole home directory\")\n@advice(\"Name the files or directories to delete. After `cd`, use `&&`, so that nothing is deleted if it fails.\")\nforbid (principal, action == Action::\"deleteFile\", resource)\nwhen {\n  [\"/home\", \"/root\", \"/root/*\"].contains(context.path) ||\n  // /home/NAME and /home/NAME/*, and nothing deeper.\n  (context.path like \"/home/*\" && !(context.path like \"/home/*/*\")) ||\n  (context.path like \"/home/*/\\*\" && !(context.path like \"/home/*/*/*\"))\n};\n\n@id(\"write-device\")\n@reason(\"it writes straight to a disk or to the kernel''s memory\")\n@advice(\"Write to a regular file.\")\nforbid (principal, action in [Action::\"writeFile\", Action::\"deleteFile\"], resource)\nwhen {\n  context.path like \"/dev/sd*\" || context.path like \"/dev/vd*\" || context.path like \"/dev/xvd*\" ||\n  context.path like \"/dev/hd*\" || context.path like \"/dev/nvme*\" || context.path like \"/dev/mmcblk*\" ||\n  context.path like \"/dev/mapper/*\" || context.path like \"/dev/disk/*\" ||\n  [\"/dev/mem\", \"/dev/kmem\", \"/proc/sysrq-trigger\"].contains(context.path)\n};\n\n@id(\"format-disk\")\n@reason(\"it formats or repartitions a disk\")\n@advice(\"Work with files and directories.\")\nforbid (principal, action == Action::\"exec\", resource)\nwhen {\n  context.program like \"mkfs*\" ||\n  [\"mke2fs\", \"mkswap\", \"wipefs\", \"blkdiscard\", \"fdisk\", \"sfdisk\", \"cfdisk\", \"sgdisk\", \"parted\"].contains(context.program)\n}\nunless { context.flags.containsAny([\"-l\", \"--list\", \"--help\", \"--version\"]) && !(context.program like \"mk*\") };\n\n@id(\"change-all-permissions\")\n@reason(\"it changes the owner or mode of a whole system directory\")\n@advice(\"Change only the files that need it.\")\nforbid (principal, action == Action::\"exec\", resource)\nwhen {\n  [\"chmod\", \"chown\", \"chgrp\"].contains(context.program) &&\n  context.flags.contains(\"-R\") &&\n  context.args.containsAny([\"/\", \"/*\", \"/bin\", \"/bin/\", \"/etc\", \"/etc/\", \"/lib\", \"/lib/\", \"/usr\", \"/usr/\", \"/var\", \"/var/\"])\n};\n\n@id(\"stop-machine\")\n@reason(\"it stops the sandbox\")\n@advice(\"Pause or delete the sandbox through the provider''s SDK.\")\nforbid (principal, action == Action::\"exec\", resource)\nwhen {\n  [\"shutdown\", \"reboot\", \"halt\", \"poweroff\", \"killall5\"].contains(context.program) ||\n  (context.program == \"systemctl\" && [\"reboot\", \"halt\", \"poweroff\"].contains(context.subcommand)) ||\n  ([\"init\", \"telinit\"].contains(context.program) && context.args.containsAny([\"0\", \"6\"])) ||\n  (context.program == \"kill\" && context.command like \"kill * -1\")\n};\n","builtin:readable-commands.cedar":"// Every other rule about commands can be dodged by a command that cannot be read, so this one refuses those.\n\n@id(\"unreadable-command\")\n@reason(\"what it would run cannot be known in advance\")\n@advice(\"Write the program and its shell text out in full, or put them in a script file and run that.\")\nforbid (principal, action == Action::\"exec\", resource)\nwhen { context.opaque };\n","builtin:remote-code.cedar":"// Code that is downloaded and run in one step, where nobody can look at it first.\n\n@id(\"remote-code\")\n@reason(\"it runs code straight from the network\")\n@advice(\"Download it to a file, read it, and then run the file.\")\nforbid (principal, action == Action::\"exec\", resource)\nwhen {\n  context.runs_input &&\n  context.fed_by.containsAny([\n    \"curl\", \"wget\", \"fetch\", \"http\", \"https\", \"xh\", \"aria2c\", \"nc\", \"ncat\", \"netcat\", \"socat\", \"telnet\", \"openssl\", \"ssh\"\n  ])\n};\n\n@id(\"remote-shell\")\n@reason(\"it hands a shell to the other end of a connection\")\n@advice(\"Run commands through the sandbox''s own API.\")\nforbid (principal, action == Action::\"exec\", resource)\nwhen {\n  [\"nc\", \"ncat\", \"netcat\"].contains(context.program) &&\n  context.flags.containsAny([\"-e\", \"-c\", \"--exec\", \"--sh-exec\", \"--lua-exec\"])\n};\n","own.cedar":"@id(\"ask-deploy\")\n@approval(\"ops\")\nforbid (principal, action == Action::\"exec\", resource) when { context.program == \"deploy\" };\n","packs.toml":"packs = [\"default\"]\n"}}', 1, 1798207545724035);
INSERT INTO public.sandboxes VALUES ('e2b', 'i6ie634fe56li50uh0slu', 'spiffe://corp.test/coder', false, '{"id":"i6ie634fe56li50uh0slu","owner":"spiffe://corp.test/coder","template":"base","tags":{"job":"1"},"home":"/home/user","created":"2026-12-25T14:05:49.565451936Z","wished_hosts":null,"shunned_hosts":[],"allowed_hosts":[],"too_wide":null,"confirmed":"1970-01-01T00:00:00Z","doomed":false,"over_quota":false,"ends":null,"ready":null}', '\x29193e9a6d339182a3b0f3909d7799cea06cb43c5a3b756e8d0db4deeefd813f8211be45260f2f047d88f6b57eee4b7b6eeee88d7e418b42e8293bb3c408c00b546b6cd34af0fad932c5209ea92e0fd7ef0224c147bf7fa418db30663432a54de811fb8693bf279ca065311a5990db01fe2fa8fa9028ac191252105e6753299969c87049cefe59e2e758c6c0bbadac903e5dfb7d500f734877d85142c7041f1c09bfd3c5b43eff18e9c9b85a3f419ce36b6f1d42fe85d19b28ee919ed175e7d6136e7515f7fd16c61dbceaab0fecc62545c3303cd38bb77f7b37773cc28f14815d59c18372be2913dbcce98aa2df0f333465bed105559cd02efc742f4ccb214b18cb7d43d3e4c1e7dfa26905a749b0a294eb8a7a4f3546a97974782a8f9376de522dc18d964d8c3ea0ef87be412a769f91cd2247819121b83cba24f73d8aecb5799873eae07dab53b55743dda2242fd9513c153bbcc9bad9bccc82c1391f67682f15e5ee2e351e7ffa0a0dbe60ae849018fa698a8fa8c74ee7d6156e02d67f71728f24254ddab426ebde137076ff48f5dd42181284c5e3b4de6d581820daf538b20a042400cd90b297aed02900b634b171ca55e4ead6b6ec8ba5b8516b3ec82179fa77fed32adcdd8a7ef294a739a21f39a59c677d7948be44b398636de4d08ccb0eec5164aa85699090e3da8d0d488221eb2d5b8039b967936a8649d27250738802a607', 4, 1798207549954673);
INSERT INTO public.usage VALUES ('01a2ad85-afad-72fc-9cd5-b49cf8c4441e', 'each spiffe://corp.test/coder', 'e2b', 'i6ie634fe56li50uh0slu', true, 1, 1024, 0, 0, 1798207549357497, 1798207849357497);
INSERT INTO public.usage_turn VALUES (1);
ALTER TABLE ONLY public._sqlx_migrations
    ADD CONSTRAINT _sqlx_migrations_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.agents
    ADD CONSTRAINT agents_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.approvals
    ADD CONSTRAINT approvals_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.audit_checkpoints
    ADD CONSTRAINT audit_checkpoints_pkey PRIMARY KEY (chain, month, seq);
ALTER TABLE ONLY public.audit_records
    ADD CONSTRAINT audit_records_pkey PRIMARY KEY (chain, seq, "time");
ALTER TABLE ONLY public.audit_records_2026_12
    ADD CONSTRAINT audit_records_2026_12_pkey PRIMARY KEY (chain, seq, "time");
ALTER TABLE ONLY public.chain_progress
    ADD CONSTRAINT chain_progress_pkey PRIMARY KEY (chain);
ALTER TABLE ONLY public.notes
    ADD CONSTRAINT notes_pkey PRIMARY KEY (provider, name);
ALTER TABLE ONLY public.policy_versions
    ADD CONSTRAINT policy_versions_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.sandboxes
    ADD CONSTRAINT sandboxes_pkey PRIMARY KEY (provider, id);
ALTER TABLE ONLY public.usage
    ADD CONSTRAINT usage_pkey PRIMARY KEY (id, pool);
CREATE INDEX agents_changed ON public.agents USING btree (changed_at);
CREATE INDEX approvals_by_agent ON public.approvals USING btree (agent, expires);
CREATE UNIQUE INDEX approvals_pending ON public.approvals USING btree (fingerprint) WHERE (status = 'pending'::text);
CREATE INDEX audit_by_agent ON ONLY public.audit_records USING btree (agent, "time") WHERE (agent IS NOT NULL);
CREATE INDEX audit_by_id ON ONLY public.audit_records USING btree (id);
CREATE INDEX audit_by_sandbox ON ONLY public.audit_records USING btree (sandbox, kind, "time") WHERE (sandbox IS NOT NULL);
CREATE INDEX audit_by_term ON ONLY public.audit_terms USING btree (term, "time");
CREATE INDEX audit_by_time ON ONLY public.audit_records USING btree ("time") WHERE (kind = 'decision'::text);
CREATE INDEX audit_refusals_by_agent ON ONLY public.audit_records USING btree (agent, decision, "time") WHERE (decision <> 'allow'::text);
CREATE INDEX audit_records_2026_12_agent_decision_time_idx ON public.audit_records_2026_12 USING btree (agent, decision, "time") WHERE (decision <> 'allow'::text);
CREATE INDEX audit_records_2026_12_agent_time_idx ON public.audit_records_2026_12 USING btree (agent, "time") WHERE (agent IS NOT NULL);
CREATE INDEX audit_refusals ON ONLY public.audit_records USING btree (decision, "time") WHERE (decision <> 'allow'::text);
CREATE INDEX audit_records_2026_12_decision_time_idx ON public.audit_records_2026_12 USING btree (decision, "time") WHERE (decision <> 'allow'::text);
CREATE INDEX audit_records_2026_12_id_idx ON public.audit_records_2026_12 USING btree (id);
CREATE INDEX audit_records_2026_12_sandbox_kind_time_idx ON public.audit_records_2026_12 USING btree (sandbox, kind, "time") WHERE (sandbox IS NOT NULL);
CREATE INDEX audit_records_2026_12_time_idx ON public.audit_records_2026_12 USING btree ("time") WHERE (kind = 'decision'::text);
CREATE INDEX audit_terms_2026_12_term_time_idx ON public.audit_terms_2026_12 USING btree (term, "time");
CREATE INDEX sandboxes_changed ON public.sandboxes USING btree (changed_at);
CREATE INDEX usage_by_pool ON public.usage USING btree (pool, ends);
CREATE INDEX usage_by_sandbox ON public.usage USING btree (provider, sandbox);
CREATE INDEX usage_live ON public.usage USING btree (ends) WHERE live;
ALTER INDEX public.audit_refusals_by_agent ATTACH PARTITION public.audit_records_2026_12_agent_decision_time_idx;
ALTER INDEX public.audit_by_agent ATTACH PARTITION public.audit_records_2026_12_agent_time_idx;
ALTER INDEX public.audit_refusals ATTACH PARTITION public.audit_records_2026_12_decision_time_idx;
ALTER INDEX public.audit_by_id ATTACH PARTITION public.audit_records_2026_12_id_idx;
ALTER INDEX public.audit_records_pkey ATTACH PARTITION public.audit_records_2026_12_pkey;
ALTER INDEX public.audit_by_sandbox ATTACH PARTITION public.audit_records_2026_12_sandbox_kind_time_idx;
ALTER INDEX public.audit_by_time ATTACH PARTITION public.audit_records_2026_12_time_idx;
ALTER INDEX public.audit_by_term ATTACH PARTITION public.audit_terms_2026_12_term_time_idx;
CREATE TRIGGER changed AFTER INSERT OR UPDATE ON public.agents FOR EACH STATEMENT EXECUTE FUNCTION public.notify_registry();
CREATE TRIGGER changed AFTER INSERT OR UPDATE ON public.sandboxes FOR EACH STATEMENT EXECUTE FUNCTION public.notify_registry();
