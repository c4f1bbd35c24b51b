-- A run in format 3. Its first generation followed outside weights, and is empty. The second has
-- two collected groups with an image, one of them in an unsaved step; a failed episode; an
-- evaluation; a group posted under a key and delivered; and a posted group that is held.
PRAGMA application_id = 1953653868;
PRAGMA user_version = 3;
BEGIN TRANSACTION;
CREATE TABLE deliveries (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        generation INTEGER NOT NULL REFERENCES generations,
        trainer TEXT NOT NULL,
        key TEXT,
        size INTEGER NOT NULL,
        made REAL NOT NULL,
        acknowledged INTEGER NOT NULL,
        UNIQUE (generation, trainer, key)
    );
INSERT INTO "deliveries" VALUES(1,2,'atropos',NULL,1,1.79823745390550184244e+09,0);
CREATE TABLE episodes (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        generation INTEGER NOT NULL REFERENCES generations,
        session TEXT NOT NULL,
        group_id INTEGER REFERENCES groups,
        slot INTEGER,  -- its place in the group; retries share one
        state TEXT NOT NULL,
        failure TEXT,
        reward REAL,
        score REAL,
        passed INTEGER NOT NULL DEFAULT 0,
        turns INTEGER NOT NULL DEFAULT 0,
        metrics TEXT NOT NULL DEFAULT '{}',
        report TEXT NOT NULL DEFAULT '',
        started REAL NOT NULL,
        ended REAL,
        UNIQUE (generation, session)
    );
INSERT INTO "episodes" VALUES(1,2,'06e71e7e5b354775bb1b276387310f3d',1,0,'failed','not this time',NULL,NULL,0,0,'{}','',1.79823745356967878341e+09,1.79823745357022094729e+09);
INSERT INTO "episodes" VALUES(2,2,'07d983bf965a4ebba843ede040136d30',1,0,'scored',NULL,0.9,0.9,1,1,'{"turns": 1.0, "sampled_tokens": 3.0, "corrections": 0.0, "cut_off": 1.0, "seconds": 0.12263766799878795, "engine_seconds": 0.12140913800249109}','',1.79823745357136797907e+09,1.79823745369460225107e+09);
INSERT INTO "episodes" VALUES(3,2,'49a32eb11c204de7943724922a143810',1,1,'scored',NULL,0.6,0.6,1,1,'{"turns": 1.0, "sampled_tokens": 3.0, "corrections": 0.0, "cut_off": 1.0, "seconds": 0.13495870199403726, "engine_seconds": 0.13468633199954638}','',1.7982374535735857487e+09,1798237453.70896);
INSERT INTO "episodes" VALUES(4,2,'1900e28d43f143d3a4382cd3d43bfbdd',2,0,'scored',NULL,0.2,0.2,0,1,'{"turns": 1.0, "sampled_tokens": 3.0, "corrections": 0.0, "cut_off": 1.0, "seconds": 0.12652648099901853, "engine_seconds": 0.12621207200572826}','',1.79823745358329915994e+09,1.79823745371060895919e+09);
INSERT INTO "episodes" VALUES(5,2,'8511d847cb9b49ff9ca4e920fb905ecf',2,1,'scored',NULL,0.9,0.9,1,1,'{"turns": 1.0, "sampled_tokens": 3.0, "corrections": 0.0, "cut_off": 1.0, "seconds": 0.11455338900123024, "engine_seconds": 0.11427679099870147}','',1.79823745358489632604e+09,1.79823745369985938074e+09);
INSERT INTO "episodes" VALUES(6,2,'e693a625859648cb998f2a7949615b88',3,0,'failed','not this time',NULL,NULL,0,0,'{}','',1.79823745380631017684e+09,1.79823745380690741537e+09);
INSERT INTO "episodes" VALUES(7,2,'708343a815124257ba65ef00d41a1af8',3,0,'scored',NULL,0.3,0.3,0,1,'{"turns": 1.0, "sampled_tokens": 3.0, "corrections": 0.0, "cut_off": 1.0, "seconds": 0.07644214999891119, "engine_seconds": 0.0761081140008173}','',1.79823745380804419515e+09,1.79823745388489055633e+09);
CREATE TABLE evaluations (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        generation INTEGER NOT NULL REFERENCES generations,
        version INTEGER NOT NULL,
        method TEXT NOT NULL,
        result TEXT
    );
INSERT INTO "evaluations" VALUES(1,2,0,'1 at 1.0','{"id":1,"step":0,"policy_version":0,"tasks":1,"samples":1,"temperature":1.0,"episodes":1,"failed":0,"pass_rate":0.0,"interval":[0.0,0.7934567085261071],"pass_at_k":{"1":0.0},"metrics":{"corrections":0.0,"cut_off":1.0,"engine_seconds":0.0761081140008173,"reward":0.3,"sampled_tokens":3.0,"seconds":0.07644214999891119,"turns":1.0}}');
CREATE TABLE generations (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        opened REAL NOT NULL,
        config TEXT NOT NULL,
        finished INTEGER NOT NULL DEFAULT 0
    , outside INTEGER NOT NULL DEFAULT 0);
INSERT INTO "generations" VALUES(1,1.79823744791353249544e+09,'{}',0,1);
INSERT INTO "generations" VALUES(2,1.79823745354919981953e+09,'{"model": "tiny", "tokenizer": null, "start_from": null, "seed": 0, "env": {"name": "env.py:Letters", "tasks": null, "dataset": null, "dataset_split": "train", "dataset_cache": null, "checked": null, "default_image": null, "test_timeout": null, "overfit": null, "options": {}, "generated": null, "kinds": null, "reward": "binary", "geo3k": {"checks": 2, "max_turns": null, "bare_numbers": false, "instructions": null, "max_images": null, "echo_images": false, "blank_images": false}, "runner": {}, "mix": {}}, "agent": {"kind": "command", "max_turns": 16, "system_prompt": null, "toolsets": ["terminal", "file"], "examples": [], "command": "", "env": {}, "timeout": 600.0}, "sampling": {"temperature": 1.0, "max_tokens": 3, "max_context": 16384}, "template": {"tool_format": "auto", "reasoning": "keep", "corrections": 1, "options": {}, "images": {}}, "train": {"steps": 3, "group_size": 2, "groups_per_step": 2, "max_replacements": null, "lora": {"rank": 16, "alpha": 32.0, "targets": null}, "learning_rate": 0.01, "weight_decay": 0.0, "max_grad_norm": 1.0, "loss": "grpo", "advantage": "centered", "clip_low": 0.2, "clip_high": 0.28, "kl": 0.0, "tokens_per_pass": 2048, "activation_checkpointing": false, "processes": 1, "sharded": false, "overlap": true, "max_staleness": 4, "skip_equal_scores": true, "max_skipped_groups": 128, "checkpoint_every": 1, "keep_checkpoints": 3}, "eval": {"tasks": 4, "max_share": 0.2, "subset": null, "samples": 1, "temperature": null, "every": 10}, "rollout": {"concurrency": 32, "retries": 2, "timeout": 3600.0, "max_failed_groups": 8, "task_order": "shuffled"}, "ray": {"address": null, "episodes": 8, "cpus": 1.0, "resources": {}, "variables": [], "files": [], "shared": [], "exclude": ["*.sif"], "max_copy_mb": 4096, "timeout": 600.0}, "engine": {"kind": "local", "urls": [], "model": null, "api_key_env": null, "timeout": 540.0, "retries": 8, "body": {}, "weights": "run", "weights_dir": null, "server_weights_dir": null, "max_logprob_gap": 0.15, "device": "cpu", "dtype": "float32", "cache_mb": 16, "max_batch": 64}, "sandbox": {"kind": "auto", "host_image": "python:3.12-slim", "command_timeout": 30.0, "max_output": 8192, "memory_mb": 2048, "disk_mb": 1024, "max_processes": 256, "cpus": null, "network": false, "mounts": {}, "writable": [], "protected": ["/bin", "/sbin", "/lib", "/lib[x0-9]*", "/usr/bin", "/usr/sbin", "/usr/lib*", "/usr/local/lib", "/usr/local/bin/python", "/usr/local/bin/python[0-9]*", "/usr/local/bin/pytest", "/etc/ld.so.*", "/etc/nsswitch.conf", "/etc/alternatives", "/etc/python*"], "builder": "auto", "build_network": "host", "parallel_builds": 4}, "gateway": {"max_sessions": 4096, "idle_timeout": 600.0, "max_parallel": 64, "max_turns": 10000}, "atropos": {"file": null, "options": {}, "port": null, "timeout": 1800.0}, "log": {"wandb": false, "tensorboard": false, "name": null, "project": "treadle", "min_groups": 1}, "endpoints": {}}',0,0);
CREATE TABLE groups (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        generation INTEGER NOT NULL REFERENCES generations,
        task TEXT,
        draw INTEGER,  -- its place in the order of training tasks
        evaluation INTEGER REFERENCES evaluations,
        size INTEGER NOT NULL,
        attempts INTEGER NOT NULL DEFAULT 0,
        state TEXT NOT NULL,
        reason TEXT,
        version INTEGER NOT NULL,  -- the policy's when it was opened: none of it is older
        members BLOB,  -- a posted group's sequences and scores
        extra BLOB, source INTEGER, held INTEGER NOT NULL DEFAULT 0, delivery INTEGER REFERENCES deliveries,
        FOREIGN KEY (generation, task) REFERENCES tasks
    );
INSERT INTO "groups" VALUES(1,2,'t2',0,NULL,2,3,'trained',NULL,0,NULL,NULL,NULL,0,NULL);
INSERT INTO "groups" VALUES(2,2,'t1',1,NULL,2,2,'ready',NULL,0,NULL,NULL,NULL,0,NULL);
INSERT INTO "groups" VALUES(3,2,'t0',NULL,1,1,2,'evaluated',NULL,0,NULL,NULL,NULL,0,NULL);
INSERT INTO "groups" VALUES(4,2,NULL,NULL,NULL,2,0,'handed',NULL,0,NULL,NULL,0,0,1);
INSERT INTO "groups" VALUES(5,2,NULL,NULL,NULL,1,0,'ready',NULL,1,NULL,NULL,0,1,NULL);
CREATE TABLE images (
        sha256 TEXT PRIMARY KEY,
        media_type TEXT NOT NULL,
        data BLOB NOT NULL
    );
INSERT INTO "images" VALUES('ac0383f76078e7cc6c22617a6b0d2357cec851ea1621b2b5ee11cdf0610849c0','image/png',X'89504E470D0A1A0A0000000D4948445200000002000000020802000000FDD49A730000001749444154789C63FCBA315577E66786ED13EF677DBC0100367E0820D7AE6E500000000049454E44AE426082');
CREATE TABLE notes (
        generation INTEGER NOT NULL REFERENCES generations,
        name TEXT NOT NULL,
        value BLOB NOT NULL,
        PRIMARY KEY (generation, name)
    );
INSERT INTO "notes" VALUES(2,'curriculum',X'7B22223A5B322C325D7D');
INSERT INTO "notes" VALUES(2,'atropos',X'7B22726567697374726174696F6E223A7B2277616E64625F67726F7570223A2267726F7570222C2277616E64625F70726F6A656374223A2270726F6A656374222C2262617463685F73697A65223A342C226D61785F746F6B656E5F6C656E223A36342C22636865636B706F696E745F646972223A22636865636B706F696E7473222C22736176655F636865636B706F696E745F696E74657276616C223A352C227374617274696E675F73746570223A302C226E756D5F7374657073223A31307D2C2273746172746564223A747275652C22656E7673223A5B7B2273657474696E6773223A7B226D61785F746F6B656E5F6C656E677468223A36342C22646573697265645F6E616D65223A2273756D73222C22776569676874223A312E302C2267726F75705F73697A65223A322C226D696E5F62617463685F616C6C6F636174696F6E223A6E756C6C7D2C226E616D65223A2273756D735F30222C226B6579223A6E756C6C2C22636F6E6E6563746564223A747275657D5D2C226D61785F746F6B656E5F6C656E223A36347D');
CREATE TABLE passes (  -- of each group that is no longer open
        generation INTEGER NOT NULL,
        task TEXT NOT NULL,
        group_id INTEGER NOT NULL,
        scored INTEGER NOT NULL,
        passed INTEGER NOT NULL,
        PRIMARY KEY (generation, task, group_id)
    ) WITHOUT ROWID;
INSERT INTO "passes" VALUES(2,'t0',3,1,0);
INSERT INTO "passes" VALUES(2,'t1',2,2,1);
INSERT INTO "passes" VALUES(2,'t2',1,2,2);
CREATE TABLE posts (  -- apart from groups, or each change of state would write it again
        group_id INTEGER PRIMARY KEY REFERENCES groups,
        body BLOB NOT NULL
    );
INSERT INTO "posts" VALUES(4,X'18576590CD0A02310C84DF25E7585AC18BAF524AA9362EC5FE2C69772FE2BB4B17772D7809E19B6132E405AD3C2957B86AADF06C709B0621B9FADCE84949B909DFC520D47B61EAA21412959006C1F9D5E5E6A68EF3122302D3C3C632CD5C6E074B54EBE8992813BB164AB6B363970E21E40731E53B0D115A2B21F124C5A5B7DC57835056620E7E88E5B2CCF60F8734DEA6BCDAE0E12A117CA82DC4685B7F850DFEF0ECC2AF44E7EF0F94676853');
INSERT INTO "posts" VALUES(5,X'1857658FD10A83300C45FF25CF9DD4C15EFC159192D928C19A4A5A7D19FBF7D18DB9C21E73EEE51EF2801C1792045DDFB7E63A0C06564CCBFBBEB4D67E501AA352616D630703E80F948C7341B2876040697221CE9BC6FBC9564AA9EECC24A498398ADB50713D0396899464A46AA22F2A73B1CDADF8E341AAECAB2D8DFBE6FE30AFB590E470ECA1B3063CA7CC21B85C9E75ECCFCE37F8990B7FBE00F57861C7');
CREATE TABLE receipts (
        generation INTEGER NOT NULL REFERENCES generations,
        key TEXT NOT NULL,
        checksum INTEGER NOT NULL,
        reply BLOB NOT NULL,
        PRIMARY KEY (generation, key)
    );
INSERT INTO "receipts" VALUES(2,'post-1',1903860101,X'5B6E756C6C5D');
CREATE TABLE standings (  -- the same, by task
        generation INTEGER NOT NULL,
        task TEXT NOT NULL,
        scored INTEGER NOT NULL,
        passed INTEGER NOT NULL,
        PRIMARY KEY (generation, task)
    ) WITHOUT ROWID;
INSERT INTO "standings" VALUES(2,'t0',1,0);
INSERT INTO "standings" VALUES(2,'t1',2,1);
INSERT INTO "standings" VALUES(2,'t2',2,2);
CREATE TABLE step_groups (
        step INTEGER NOT NULL REFERENCES steps,
        group_id INTEGER NOT NULL REFERENCES groups,
        PRIMARY KEY (step, group_id)
    );
INSERT INTO "step_groups" VALUES(1,1);
CREATE TABLE steps (
        version INTEGER PRIMARY KEY REFERENCES versions,
        generation INTEGER NOT NULL REFERENCES generations,
        number INTEGER NOT NULL,
        parent INTEGER NOT NULL,
        state TEXT NOT NULL,
        fingerprint TEXT NOT NULL,
        metrics TEXT NOT NULL,
        ended REAL NOT NULL
    , max_staleness INTEGER);
INSERT INTO "steps" VALUES(1,2,1,0,'unsaved','c6b51a177a97464fb214c4f3b52a5228544f32225ca8743fdecc82b66a3298c1','{"time/rollout": 1.0}',1.79823745389929962154e+09,1);
CREATE TABLE tallies (
        generation INTEGER NOT NULL,
        kind TEXT NOT NULL,  -- episodes or groups
        state TEXT NOT NULL,
        reason TEXT NOT NULL,
        n INTEGER NOT NULL,
        PRIMARY KEY (generation, kind, state, reason)
    ) WITHOUT ROWID;
INSERT INTO "tallies" VALUES(2,'episodes','failed','not this time',2);
INSERT INTO "tallies" VALUES(2,'episodes','running','',0);
INSERT INTO "tallies" VALUES(2,'episodes','scored','',5);
INSERT INTO "tallies" VALUES(2,'groups','evaluated','',1);
INSERT INTO "tallies" VALUES(2,'groups','handed','',1);
INSERT INTO "tallies" VALUES(2,'groups','open','',0);
INSERT INTO "tallies" VALUES(2,'groups','ready','',2);
INSERT INTO "tallies" VALUES(2,'groups','trained','',1);
CREATE TABLE tasks (
        generation INTEGER NOT NULL REFERENCES generations,
        id TEXT NOT NULL,
        split TEXT NOT NULL,
        prompt TEXT NOT NULL,
        PRIMARY KEY (generation, id)
    );
INSERT INTO "tasks" VALUES(2,'t1','train','Look.');
INSERT INTO "tasks" VALUES(2,'t2','train','Look.');
INSERT INTO "tasks" VALUES(2,'t0','eval','Look.');
CREATE TABLE turns (
        episode INTEGER NOT NULL REFERENCES episodes,
        position INTEGER NOT NULL,
        parent INTEGER,
        messages TEXT NOT NULL,
        prompt_ids BLOB NOT NULL,
        sampled_ids BLOB NOT NULL,
        logprobs BLOB,
        version INTEGER NOT NULL,
        temperature REAL NOT NULL,
        finish_reason TEXT NOT NULL,
        images TEXT NOT NULL, tools TEXT NOT NULL DEFAULT '[]', options TEXT NOT NULL DEFAULT '{}', filters TEXT NOT NULL DEFAULT '{}',
        PRIMARY KEY (episode, position)
    );
INSERT INTO "turns" VALUES(2,0,NULL,'[{"role": "user", "content": "Look.", "images": [{"at": 5, "sha256": "ac0383f76078e7cc6c22617a6b0d2357cec851ea1621b2b5ee11cdf0610849c0"}]}, {"role": "assistant", "content": "\ufffd\ufffd\ufffd"}]',X'0001000054000000520000004400000051000000C60000002B0000004E0000004E0000004A0000000D0000000301000004010000020100000201000002010000020100000301000001010000C600000000010000400000005200000052000000480000005200000053000000400000004D00000053000000C6000000',X'7A000000A80000009A000000',X'B6C392C0CC8EABC0DC4885C0',0,1.0,'length','[["ac0383f76078e7cc6c22617a6b0d2357cec851ea1621b2b5ee11cdf0610849c0", 11, 18, 258]]','[]','{}','{}');
INSERT INTO "turns" VALUES(5,0,NULL,'[{"role": "user", "content": "Look.", "images": [{"at": 5, "sha256": "ac0383f76078e7cc6c22617a6b0d2357cec851ea1621b2b5ee11cdf0610849c0"}]}, {"role": "assistant", "content": "EV\u000e"}]',X'0001000054000000520000004400000051000000C60000002B0000004E0000004E0000004A0000000D0000000301000004010000020100000201000002010000020100000301000001010000C600000000010000400000005200000052000000480000005200000053000000400000004D00000053000000C6000000',X'2400000035000000CA000000',X'6EDC56C0FA96ADC00D0F59C0',0,1.0,'length','[["ac0383f76078e7cc6c22617a6b0d2357cec851ea1621b2b5ee11cdf0610849c0", 11, 18, 258]]','[]','{}','{}');
INSERT INTO "turns" VALUES(3,0,NULL,'[{"role": "user", "content": "Look.", "images": [{"at": 5, "sha256": "ac0383f76078e7cc6c22617a6b0d2357cec851ea1621b2b5ee11cdf0610849c0"}]}, {"role": "assistant", "content": "\ufffd\ufffd"}]',X'0001000054000000520000004400000051000000C60000002B0000004E0000004E0000004A0000000D0000000301000004010000020100000201000002010000020100000301000001010000C600000000010000400000005200000052000000480000005200000053000000400000004D00000053000000C6000000',X'AB0000009F000000F0000000',X'AA6457C0EE1F7BC006B5AFC0',0,1.0,'length','[["ac0383f76078e7cc6c22617a6b0d2357cec851ea1621b2b5ee11cdf0610849c0", 11, 18, 258]]','[]','{}','{}');
INSERT INTO "turns" VALUES(4,0,NULL,'[{"role": "user", "content": "Look.", "images": [{"at": 5, "sha256": "ac0383f76078e7cc6c22617a6b0d2357cec851ea1621b2b5ee11cdf0610849c0"}]}, {"role": "assistant", "content": "\ufffdE("}]',X'0001000054000000520000004400000051000000C60000002B0000004E0000004E0000004A0000000D0000000301000004010000020100000201000002010000020100000301000001010000C600000000010000400000005200000052000000480000005200000053000000400000004D00000053000000C6000000',X'930000002400000007000000',X'6B8E61C0BAC1A6C05A7AE9C0',0,1.0,'length','[["ac0383f76078e7cc6c22617a6b0d2357cec851ea1621b2b5ee11cdf0610849c0", 11, 18, 258]]','[]','{}','{}');
INSERT INTO "turns" VALUES(7,0,NULL,'[{"role": "user", "content": "Look.", "images": [{"at": 5, "sha256": "ac0383f76078e7cc6c22617a6b0d2357cec851ea1621b2b5ee11cdf0610849c0"}]}, {"role": "assistant", "content": "\ufffd.\u0004"}]',X'0001000054000000520000004400000051000000C60000002B0000004E0000004E0000004A0000000D0000000301000004010000020100000201000002010000020100000301000001010000C600000000010000400000005200000052000000480000005200000053000000400000004D00000053000000C6000000',X'AB0000000D000000C0000000',X'AD6457C04A17C5C0483A5FC0',0,1.0,'length','[["ac0383f76078e7cc6c22617a6b0d2357cec851ea1621b2b5ee11cdf0610849c0", 11, 18, 258]]','[]','{}','{}');
CREATE TABLE versions (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        source TEXT  -- the folder of weights from outside, or NULL if a step made it
    );
INSERT INTO "versions" VALUES(1,NULL);
CREATE INDEX groups_by_state ON groups (generation, state);
CREATE INDEX groups_by_draw ON groups (generation, draw);
CREATE INDEX groups_by_evaluation ON groups (evaluation) WHERE evaluation IS NOT NULL;
CREATE INDEX episodes_by_group ON episodes (group_id);
CREATE INDEX episodes_by_state ON episodes (generation, state);
CREATE INDEX deliveries_by_state ON deliveries (generation, trainer, acknowledged);
CREATE INDEX groups_by_delivery ON groups (delivery) WHERE delivery IS NOT NULL;
CREATE TRIGGER episode_added AFTER INSERT ON episodes BEGIN
        INSERT INTO tallies VALUES (new.generation, 'episodes', new.state, '', 1)
        ON CONFLICT DO UPDATE SET n = n + 1;
    END;
CREATE TRIGGER episode_moved AFTER UPDATE OF state ON episodes BEGIN
        INSERT INTO tallies VALUES
            (old.generation, 'episodes', old.state, coalesce(old.failure, ''), -1),
            (new.generation, 'episodes', new.state, coalesce(new.failure, ''), 1)
        ON CONFLICT DO UPDATE SET n = n + excluded.n;
    END;
CREATE TRIGGER group_added AFTER INSERT ON groups BEGIN
        INSERT INTO tallies VALUES (new.generation, 'groups', new.state, '', 1)
        ON CONFLICT DO UPDATE SET n = n + 1;
    END;
CREATE TRIGGER group_moved AFTER UPDATE OF state ON groups BEGIN
        INSERT INTO tallies VALUES
            (old.generation, 'groups', old.state, coalesce(old.reason, ''), -1),
            (new.generation, 'groups', new.state, coalesce(new.reason, ''), 1)
        ON CONFLICT DO UPDATE SET n = n + excluded.n;
    END;
CREATE INDEX standings_by_rate ON standings (generation, 1.0 * passed / scored);
CREATE TRIGGER passes_added AFTER INSERT ON passes BEGIN
        INSERT INTO standings VALUES (new.generation, new.task, new.scored, new.passed)
        ON CONFLICT DO UPDATE SET scored = scored + new.scored, passed = passed + new.passed;
    END;
CREATE TRIGGER group_closed AFTER UPDATE OF state ON groups WHEN old.state = 'open' BEGIN
        INSERT INTO passes SELECT new.generation, new.task, new.id, count(*), sum(passed)
        FROM episodes WHERE group_id = new.id AND reward IS NOT NULL GROUP BY group_id
        ON CONFLICT DO NOTHING;
    END;
CREATE INDEX groups_by_task ON groups (generation, task) WHERE task IS NOT NULL;
CREATE INDEX steps_by_number ON steps (generation, number) WHERE state != 'rolled back';
CREATE INDEX groups_posted ON groups (generation) WHERE task IS NULL;
CREATE INDEX steps_by_state ON steps (generation, state);
CREATE INDEX evaluations_by_version ON evaluations (generation, version);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('deliveries',1);
INSERT INTO "sqlite_sequence" VALUES('generations',2);
INSERT INTO "sqlite_sequence" VALUES('groups',5);
INSERT INTO "sqlite_sequence" VALUES('episodes',7);
INSERT INTO "sqlite_sequence" VALUES('evaluations',1);
INSERT INTO "sqlite_sequence" VALUES('versions',1);
COMMIT;
