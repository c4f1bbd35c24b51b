-- A run in format 2: one collected group, one evaluation, and a posted group that was handed over.
PRAGMA application_id = 1953653868;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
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
INSERT INTO "episodes" VALUES(1,1,'8196ad490a8f4df187a7056319e3222d',1,0,'scored',NULL,8.33333333333333287074e-02,8.33333333333333287074e-02,0,2,'{"turns": 2.0, "sampled_tokens": 12.0, "corrections": 0.0, "cut_off": 1.0, "seconds": 0.2473777240011259, "engine_seconds": 0.24664345000201138}','',1.798227074947173357e+09,1.79822707520423340794e+09);
INSERT INTO "episodes" VALUES(2,1,'af28576613fd4736ab534b2d7bef6abf',1,1,'scored',NULL,1.66666666666666657414e-01,1.66666666666666657414e-01,0,2,'{"turns": 2.0, "sampled_tokens": 12.0, "corrections": 0.0, "cut_off": 1.0, "seconds": 0.24245072799749323, "engine_seconds": 0.24202843699822552}','',1.79822707496666717532e+09,1.7982270752171788216e+09);
INSERT INTO "episodes" VALUES(3,1,'b675b1e34065416a900293c8a46b3085',2,0,'scored',NULL,1.66666666666666657414e-01,1.66666666666666657414e-01,0,2,'{"turns": 2.0, "sampled_tokens": 12.0, "corrections": 0.0, "cut_off": 1.0, "seconds": 0.1870329480007058, "engine_seconds": 0.1866437099997711}','',1.79822707545317745205e+09,1.79822707564307165146e+09);
CREATE TABLE evaluations (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        generation INTEGER NOT NULL REFERENCES generations,
        version INTEGER NOT NULL,
        method TEXT NOT NULL,
        result TEXT
    );
INSERT INTO "evaluations" VALUES(1,1,0,'1 at 1.0','{"id":1,"step":0,"policy_version":0,"tasks":1,"samples":1,"temperature":1.0,"episodes":1,"failed":0,"pass_rate":0.0,"interval":[0.0,0.7934567085261071],"pass_at_k":{"1":0.0},"metrics":{"corrections":0.0,"cut_off":1.0,"engine_seconds":0.1866437099997711,"reward":0.16666666666666666,"sampled_tokens":12.0,"seconds":0.1870329480007058,"turns":2.0}}');
CREATE TABLE generations (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        opened REAL NOT NULL,
        config TEXT NOT NULL,
        finished INTEGER NOT NULL DEFAULT 0
    );
INSERT INTO "generations" VALUES(1,1798227074.89925,'{"model": "tiny", "tokenizer": null, "start_from": null, "seed": 0, "env": {"name": "env.py:Letters", "tasks": null, "dataset": null, "dataset_split": "train", "dataset_cache": null, "checked": null, "default_image": null, "test_timeout": null, "overfit": null, "options": {}, "generated": null, "kinds": null, "reward": "binary"}, "agent": {"kind": "command", "max_turns": 16, "system_prompt": null, "toolsets": ["terminal", "file"], "examples": [], "command": "", "env": {}, "timeout": 600.0}, "sampling": {"temperature": 1.0, "max_tokens": 6, "max_context": 16384}, "template": {"tool_format": "auto", "reasoning": "keep", "corrections": 1, "options": {}}, "train": {"steps": 3, "group_size": 2, "groups_per_step": 2, "lora": {"rank": 16, "alpha": 32.0, "targets": null}, "learning_rate": 0.01, "weight_decay": 0.0, "max_grad_norm": 1.0, "loss": "grpo", "advantage": "centered", "clip_low": 0.2, "clip_high": 0.28, "kl": 0.0, "tokens_per_pass": 2048, "max_staleness": 4, "skip_equal_scores": true, "max_skipped_groups": 128, "checkpoint_every": 1, "keep_checkpoints": 3}, "eval": {"tasks": 1, "max_share": 0.2, "subset": null, "samples": 1, "temperature": null, "every": 10}, "rollout": {"concurrency": 32, "retries": 2, "timeout": 3600.0, "max_failed_groups": 8}, "engine": {"kind": "local", "urls": [], "model": null, "api_key_env": null, "timeout": 540.0, "retries": 8, "body": {}, "weights_dir": null, "server_weights_dir": null, "max_logprob_gap": 0.15, "device": "cpu", "dtype": "float32", "cache_mb": 16, "max_batch": 64}, "sandbox": {"kind": "auto", "host_image": "python:3.12-slim", "command_timeout": 30.0, "max_output": 8192, "memory_mb": 2048, "disk_mb": 1024, "max_processes": 256, "cpus": null, "network": false, "mounts": {}, "protected": ["/bin", "/sbin", "/lib", "/lib[x0-9]*", "/usr/bin", "/usr/sbin", "/usr/lib*", "/usr/local/lib", "/usr/local/bin/python", "/usr/local/bin/python[0-9]*", "/usr/local/bin/pytest", "/etc/ld.so.*", "/etc/nsswitch.conf", "/etc/alternatives", "/etc/python*"], "builder": "auto", "build_network": "host", "parallel_builds": 4}, "gateway": {"max_sessions": 4096, "idle_timeout": 600.0, "max_parallel": 64, "max_turns": 10000}, "log": {"wandb": false, "tensorboard": false, "name": null, "project": "treadle", "min_groups": 1}, "endpoints": {}}',0);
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
        extra BLOB,
        FOREIGN KEY (generation, task) REFERENCES tasks
    );
INSERT INTO "groups" VALUES(1,1,'t18',0,NULL,2,2,'ready',NULL,0,NULL,NULL);
INSERT INTO "groups" VALUES(2,1,'t10',NULL,1,1,1,'evaluated',NULL,0,NULL,NULL);
INSERT INTO "groups" VALUES(3,1,NULL,NULL,NULL,2,0,'handed',NULL,0,X'9284A6726577617264CB0000000000000000A573636F7265CB0000000000000000A6706173736564C2AC7472616A6563746F726965739185A6746F6B656E73920102A96C6F73735F6D61736B920001A86C6F6770726F627392CB0000000000000000CBBFE0000000000000AC74656D70657261747572657392CB3FF0000000000000CB3FF0000000000000AE706F6C6963795F76657273696F6E0084A6726577617264CB3FF0000000000000A573636F7265CB3FF0000000000000A6706173736564C3AC7472616A6563746F726965739185A6746F6B656E73920102A96C6F73735F6D61736B920001A86C6F6770726F627392CB0000000000000000CBBFE0000000000000AC74656D70657261747572657392CB3FF0000000000000CB3FF0000000000000AE706F6C6963795F76657273696F6E00',X'81A6656E765F696400');
CREATE TABLE step_groups (
        step INTEGER NOT NULL REFERENCES steps,
        group_id INTEGER NOT NULL REFERENCES groups,
        PRIMARY KEY (step, group_id)
    );
CREATE TABLE steps (
        version INTEGER PRIMARY KEY REFERENCES versions,
        generation INTEGER NOT NULL REFERENCES generations,
        number INTEGER NOT NULL,
        parent INTEGER NOT NULL,
        state TEXT NOT NULL,
        fingerprint TEXT NOT NULL,
        metrics TEXT NOT NULL,
        ended REAL NOT NULL
    );
CREATE TABLE tasks (
        generation INTEGER NOT NULL REFERENCES generations,
        id TEXT NOT NULL,
        split TEXT NOT NULL,
        prompt TEXT NOT NULL,
        PRIMARY KEY (generation, id)
    );
INSERT INTO "tasks" VALUES(1,'t0','train','Say something about 0.');
INSERT INTO "tasks" VALUES(1,'t1','train','Say something about 1.');
INSERT INTO "tasks" VALUES(1,'t2','train','Say something about 2.');
INSERT INTO "tasks" VALUES(1,'t3','train','Say something about 3.');
INSERT INTO "tasks" VALUES(1,'t4','train','Say something about 4.');
INSERT INTO "tasks" VALUES(1,'t5','train','Say something about 5.');
INSERT INTO "tasks" VALUES(1,'t6','train','Say something about 6.');
INSERT INTO "tasks" VALUES(1,'t7','train','Say something about 7.');
INSERT INTO "tasks" VALUES(1,'t8','train','Say something about 8.');
INSERT INTO "tasks" VALUES(1,'t9','train','Say something about 9.');
INSERT INTO "tasks" VALUES(1,'t11','train','Say something about 11.');
INSERT INTO "tasks" VALUES(1,'t12','train','Say something about 12.');
INSERT INTO "tasks" VALUES(1,'t13','train','Say something about 13.');
INSERT INTO "tasks" VALUES(1,'t14','train','Say something about 14.');
INSERT INTO "tasks" VALUES(1,'t15','train','Say something about 15.');
INSERT INTO "tasks" VALUES(1,'t16','train','Say something about 16.');
INSERT INTO "tasks" VALUES(1,'t17','train','Say something about 17.');
INSERT INTO "tasks" VALUES(1,'t18','train','Say something about 18.');
INSERT INTO "tasks" VALUES(1,'t19','train','Say something about 19.');
INSERT INTO "tasks" VALUES(1,'t10','eval','Say something about 10.');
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
INSERT INTO "turns" VALUES(1,0,NULL,'[{"role": "user", "content": "Say something about 18."}, {"role": "assistant", "content": "\ufffd\ufffd\ufffd\ufffd\ufffd\u0014"}]',X'0001000054000000520000004400000051000000C6000000320000004000000058000000DC000000520000004E0000004C000000440000005300000047000000480000004D00000046000000DC00000040000000410000004E0000005400000053000000DC00000010000000170000000D00000001010000C600000000010000400000005200000052000000480000005200000053000000400000004D00000053000000C6000000',X'E700000078000000DF000000B9000000B5000000D0000000',X'60E683C01CC0A9C08CDFB3C05AA59DC0AA5F49C03D4097C0',0,1.0,'length','[]','[]','{}','{}');
INSERT INTO "turns" VALUES(1,1,0,'[{"role": "user", "content": "More."}, {"role": "assistant", "content": "\ufffd\r(\ufffd\ufffdF"}]',X'01010000C60000000001000054000000520000004400000051000000C60000002C0000004E00000051000000440000000D00000001010000C600000000010000400000005200000052000000480000005200000053000000400000004D00000053000000C6000000',X'BA000000C9000000070000007B000000E600000025000000',X'B4DF86C0B134BEC0FC58B0C07A65B0C0DEF4AAC0738878C0',0,1.0,'length','[]','[]','{}','{}');
INSERT INTO "turns" VALUES(2,0,NULL,'[{"role": "user", "content": "Say something about 18."}, {"role": "assistant", "content": "\ufffd\u001b\ufffd\u0014B\ufffd"}]',X'0001000054000000520000004400000051000000C6000000320000004000000058000000DC000000520000004E0000004C000000440000005300000047000000480000004D00000046000000DC00000040000000410000004E0000005400000053000000DC00000010000000170000000D00000001010000C600000000010000400000005200000052000000480000005200000053000000400000004D00000053000000C6000000',X'EF000000D7000000FF000000D00000002100000061000000',X'3AD097C0BF19B2C000B3C9C0DC894FC0DDCCC4C0203EBCC0',0,1.0,'length','[]','[]','{}','{}');
INSERT INTO "turns" VALUES(2,1,0,'[{"role": "user", "content": "More."}, {"role": "assistant", "content": "\ufffd\u0010\ufffd\ufffd\ufffdF"}]',X'01010000C60000000001000054000000520000004400000051000000C60000002C0000004E00000051000000440000000D00000001010000C600000000010000400000005200000052000000480000005200000053000000400000004D00000053000000C6000000',X'72000000CC000000F1000000A9000000A900000025000000',X'7883C6C0C0368FC0904FD1C064F881C00A6E83C02A4687C0',0,1.0,'length','[]','[]','{}','{}');
INSERT INTO "turns" VALUES(3,0,NULL,'[{"role": "user", "content": "Say something about 10."}, {"role": "assistant", "content": "i\ufffd3\ufffd\ufffd\u000f"}]',X'0001000054000000520000004400000051000000C6000000320000004000000058000000DC000000520000004E0000004C000000440000005300000047000000480000004D00000046000000DC00000040000000410000004E0000005400000053000000DC000000100000000F0000000D00000001010000C600000000010000400000005200000052000000480000005200000053000000400000004D00000053000000C6000000',X'480000008B000000120000009D00000083000000CB000000',X'94E2A1C03B36AEC05365CBC06504ACC0609BB6C07B96D7C0',0,1.0,'length','[]','[]','{}','{}');
INSERT INTO "turns" VALUES(3,1,0,'[{"role": "user", "content": "More."}, {"role": "assistant", "content": "\ufffd?-J\u0693"}]',X'01010000C60000000001000054000000520000004400000051000000C60000002C0000004E00000051000000440000000D00000001010000C600000000010000400000005200000052000000480000005200000053000000400000004D00000053000000C6000000',X'AD0000001E0000000C0000002900000096000000F1000000',X'531443C052CF80C05C07CBC094D5C1C08ACF89C0BEDBA8C0',0,1.0,'length','[]','[]','{}','{}');
CREATE TABLE versions (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        source TEXT  -- the folder of weights from outside, or NULL if a step made it
    );
CREATE INDEX groups_by_state ON groups (generation, state);
CREATE INDEX groups_by_draw ON groups (generation, draw);
CREATE INDEX groups_by_evaluation ON groups (evaluation) WHERE evaluation IS NOT NULL;
CREATE INDEX episodes_by_group ON episodes (group_id);
CREATE INDEX episodes_by_state ON episodes (generation, state);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('generations',1);
INSERT INTO "sqlite_sequence" VALUES('groups',3);
INSERT INTO "sqlite_sequence" VALUES('episodes',3);
INSERT INTO "sqlite_sequence" VALUES('evaluations',1);
COMMIT;
