BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('1');
CREATE TABLE audit (
	id INTEGER NOT NULL, 
	time DOUBLE NOT NULL, 
	user TEXT NOT NULL, 
	action TEXT NOT NULL, 
	target TEXT NOT NULL, 
	detail TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "audit" VALUES(1,1.79831785763828229905e+09,'(owner)','apply_documents','/v1/apply','Settings default changed; NodeType 4xfake changed; Tenant lab/a created; Tenant lab/b created; Prices default created; QuotaRequest lab/a/more created; Event raid created; Service lab/b/bots created; Job lab/a/good created; Job lab/b/bad created');
INSERT INTO "audit" VALUES(2,1.79831785839427638054e+09,'(owner)','put_user','/v1/users/ann','name ann, role member, tenant lab/a, max_priority P2');
INSERT INTO "audit" VALUES(3,1.79831785840490198137e+09,'(owner)','create_token','/v1/tokens','token 88d5934e of ann');
INSERT INTO "audit" VALUES(4,1.79831785878043651583e+09,'(owner)','cordon_node','/v1/nodes/local/cordon','');
INSERT INTO "audit" VALUES(5,1.79831785907313418393e+09,'(owner)','apply_documents','/v1/apply','Job lab/a/waits created; Job lab/a/then created');
CREATE TABLE days (
	day BIGINT NOT NULL, 
	kind TEXT NOT NULL, 
	tenant TEXT NOT NULL, 
	priority TEXT NOT NULL, 
	gpu_model TEXT NOT NULL, 
	on_loan BOOLEAN NOT NULL, 
	span DOUBLE NOT NULL, 
	gpu DOUBLE NOT NULL, 
	gpu_memory DOUBLE NOT NULL, 
	cpu DOUBLE NOT NULL, 
	memory DOUBLE NOT NULL, 
	image DOUBLE NOT NULL, 
	dataset_cache DOUBLE NOT NULL, 
	traffic DOUBLE NOT NULL, 
	PRIMARY KEY (day, kind, tenant, priority, gpu_model, on_loan)
);
CREATE TABLE documents (
	id BIGINT NOT NULL, 
	kind TEXT NOT NULL, 
	body TEXT NOT NULL, 
	environment TEXT, 
	PRIMARY KEY (id), 
	FOREIGN KEY(environment) REFERENCES environments (digest)
);
INSERT INTO "documents" VALUES(1,'Job','{"name":"good","tenant":"lab/a","command":"echo hello; sleep 1","workdir":"/","resources":{"gpu":1.0}}','b2444abccf03181dbb8b93c7dc4f117d631b850e591d45d0986cba3bf01be842');
INSERT INTO "documents" VALUES(2,'Job','{"name":"bad","tenant":"lab/b","command":"exit 3","workdir":"/","resources":{"gpu":1.0},"array":"0..1"}',NULL);
INSERT INTO "documents" VALUES(5,'Job','{"name":"waits","tenant":"lab/a","command":"echo $GREETING","workdir":"/","resources":{"gpu":2.0}}','b2444abccf03181dbb8b93c7dc4f117d631b850e591d45d0986cba3bf01be842');
INSERT INTO "documents" VALUES(6,'Job','{"name":"then","tenant":"lab/a","command":"true","workdir":"/","after":["waits"]}','b2444abccf03181dbb8b93c7dc4f117d631b850e591d45d0986cba3bf01be842');
CREATE TABLE environments (
	digest TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (digest)
);
INSERT INTO "environments" VALUES('b2444abccf03181dbb8b93c7dc4f117d631b850e591d45d0986cba3bf01be842','{"GREETING": "from-the-past", "LC_CTYPE": "C.UTF-8", "PATH": "/usr/bin:/bin"}');
CREATE TABLE events (
	id INTEGER NOT NULL, 
	time DOUBLE NOT NULL, 
	type TEXT NOT NULL, 
	workload BIGINT, 
	tenant TEXT, 
	body TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "events" VALUES(1,1.79831785763828229905e+09,'Notice',NULL,NULL,'{"time":1798317857.6382823,"reason":{"code":"changed","message":"Settings default was changed","facts":{"kind":"Settings","name":"default"}},"alert":false}');
INSERT INTO "events" VALUES(2,1.79831785763828229905e+09,'Notice',NULL,NULL,'{"time":1798317857.6382823,"reason":{"code":"changed","message":"NodeType 4xfake was changed","facts":{"kind":"NodeType","name":"4xfake"}},"alert":false}');
INSERT INTO "events" VALUES(3,1.79831785763828229905e+09,'Notice',NULL,NULL,'{"time":1798317857.6382823,"reason":{"code":"created","message":"Tenant lab/a was created","facts":{"kind":"Tenant","name":"lab/a"}},"alert":false}');
INSERT INTO "events" VALUES(4,1.79831785763828229905e+09,'Notice',NULL,NULL,'{"time":1798317857.6382823,"reason":{"code":"created","message":"Tenant lab/b was created","facts":{"kind":"Tenant","name":"lab/b"}},"alert":false}');
INSERT INTO "events" VALUES(5,1.79831785763828229905e+09,'Notice',NULL,NULL,'{"time":1798317857.6382823,"reason":{"code":"created","message":"Prices default was created","facts":{"kind":"Prices","name":"default"}},"alert":false}');
INSERT INTO "events" VALUES(6,1.79831785763828229905e+09,'Notice',NULL,NULL,'{"time":1798317857.6382823,"reason":{"code":"created","message":"QuotaRequest more was created","facts":{"kind":"QuotaRequest","name":"more"}},"alert":false}');
INSERT INTO "events" VALUES(7,1.79831785763828229905e+09,'Notice',NULL,NULL,'{"time":1798317857.6382823,"reason":{"code":"created","message":"Event raid was created","facts":{"kind":"Event","name":"raid"}},"alert":false}');
INSERT INTO "events" VALUES(8,1.79831785763828229905e+09,'Decision',4,'lab/b','{"time":1798317857.6382823,"workload":4,"name":"bots","tenant":"lab/b","kind":"submitted","reason":null,"outcome":null,"replicas":0,"loans":0,"nodes":[],"online":true,"priority":"","waited":0.0}');
INSERT INTO "events" VALUES(9,1.79831785763828229905e+09,'Decision',1,'lab/a','{"time":1798317857.6382823,"workload":1,"name":"good","tenant":"lab/a","kind":"submitted","reason":null,"outcome":null,"replicas":0,"loans":0,"nodes":[],"online":false,"priority":"P2","waited":0.0}');
INSERT INTO "events" VALUES(10,1.79831785763828229905e+09,'Decision',2,'lab/b','{"time":1798317857.6382823,"workload":2,"name":"bad-0","tenant":"lab/b","kind":"submitted","reason":null,"outcome":null,"replicas":0,"loans":0,"nodes":[],"online":false,"priority":"P2","waited":0.0}');
INSERT INTO "events" VALUES(11,1.79831785763828229905e+09,'Decision',3,'lab/b','{"time":1798317857.6382823,"workload":3,"name":"bad-1","tenant":"lab/b","kind":"submitted","reason":null,"outcome":null,"replicas":0,"loans":0,"nodes":[],"online":false,"priority":"P2","waited":0.0}');
INSERT INTO "events" VALUES(12,1.79831785763828229905e+09,'StayBegan',1,NULL,'{"time":1798317857.6382823,"workload":1,"attempt":"1.1","role":"main","replica":0,"node":"local","gpus":[0],"gpu":1000,"gpu_memory":25769803776,"cpu":16000,"memory":268435456,"on_loan":false,"tenant":"lab/a","name":"good","priority":"P2","gpu_model":"fake","has_image":false,"dataset_bytes":0,"loses":"some"}');
INSERT INTO "events" VALUES(13,1.79831785763828229905e+09,'Decision',1,'lab/a','{"time":1798317857.6382823,"workload":1,"name":"good","tenant":"lab/a","kind":"started","reason":null,"outcome":null,"replicas":1,"loans":0,"nodes":["local"],"online":false,"priority":"P2","waited":0.0}');
INSERT INTO "events" VALUES(14,1.79831785763828229905e+09,'StayBegan',2,NULL,'{"time":1798317857.6382823,"workload":2,"attempt":"2.1","role":"main","replica":0,"node":"local","gpus":[1],"gpu":1000,"gpu_memory":25769803776,"cpu":16000,"memory":268435456,"on_loan":false,"tenant":"lab/b","name":"bad-0","priority":"P2","gpu_model":"fake","has_image":false,"dataset_bytes":0,"loses":"some"}');
INSERT INTO "events" VALUES(15,1.79831785763828229905e+09,'Decision',2,'lab/b','{"time":1798317857.6382823,"workload":2,"name":"bad-0","tenant":"lab/b","kind":"started","reason":null,"outcome":null,"replicas":1,"loans":0,"nodes":["local"],"online":false,"priority":"P2","waited":0.0}');
INSERT INTO "events" VALUES(16,1.79831785763828229905e+09,'StayBegan',3,NULL,'{"time":1798317857.6382823,"workload":3,"attempt":"3.1","role":"main","replica":0,"node":"local","gpus":[2],"gpu":1000,"gpu_memory":25769803776,"cpu":16000,"memory":268435456,"on_loan":false,"tenant":"lab/b","name":"bad-1","priority":"P2","gpu_model":"fake","has_image":false,"dataset_bytes":0,"loses":"some"}');
INSERT INTO "events" VALUES(17,1.79831785763828229905e+09,'Decision',3,'lab/b','{"time":1798317857.6382823,"workload":3,"name":"bad-1","tenant":"lab/b","kind":"started","reason":null,"outcome":null,"replicas":1,"loans":0,"nodes":["local"],"online":false,"priority":"P2","waited":0.0}');
INSERT INTO "events" VALUES(18,1.79831785778374505036e+09,'StayEnded',2,NULL,'{"time":1798317857.783745,"workload":2,"attempt":"2.1","outcome":"failed","code":3}');
INSERT INTO "events" VALUES(19,1.79831785778374505036e+09,'Decision',2,'lab/b','{"time":1798317857.783745,"workload":2,"name":"bad-0","tenant":"lab/b","kind":"finished","reason":{"code":"failed","message":"it exited with code 3","facts":{"failures":1,"exit_code":3}},"outcome":"failed","replicas":0,"loans":0,"nodes":[],"online":false,"priority":"P2","waited":0.0}');
INSERT INTO "events" VALUES(20,1.79831785778374505036e+09,'StayEnded',3,NULL,'{"time":1798317857.783745,"workload":3,"attempt":"3.1","outcome":"failed","code":3}');
INSERT INTO "events" VALUES(21,1.79831785778374505036e+09,'Decision',3,'lab/b','{"time":1798317857.783745,"workload":3,"name":"bad-1","tenant":"lab/b","kind":"finished","reason":{"code":"failed","message":"it exited with code 3","facts":{"failures":1,"exit_code":3}},"outcome":"failed","replicas":0,"loans":0,"nodes":[],"online":false,"priority":"P2","waited":0.0}');
INSERT INTO "events" VALUES(22,1.79831785876464557644e+09,'StayEnded',1,NULL,'{"time":1798317858.7646456,"workload":1,"attempt":"1.1","outcome":"succeeded","code":0}');
INSERT INTO "events" VALUES(23,1.79831785876464557644e+09,'Decision',1,'lab/a','{"time":1798317858.7646456,"workload":1,"name":"good","tenant":"lab/a","kind":"finished","reason":null,"outcome":"succeeded","replicas":0,"loans":0,"nodes":[],"online":false,"priority":"P2","waited":0.0}');
INSERT INTO "events" VALUES(24,1.79831785878043651583e+09,'Notice',NULL,NULL,'{"time":1798317858.7804365,"reason":{"code":"cordoned","message":"local is cordoned","facts":{"node":"local"}},"alert":false}');
INSERT INTO "events" VALUES(25,1.79831785878043651583e+09,'Notice',NULL,'lab/b','{"time":1798317858.7804365,"reason":{"code":"guarantee_short","message":"the guarantee of lab/b is 1 GPU short","facts":{"tenant":"lab/b","gpu":1}},"alert":true}');
INSERT INTO "events" VALUES(26,1.79831785878043651583e+09,'Notice',NULL,'lab/a','{"time":1798317858.7804365,"reason":{"code":"guarantee_short","message":"the guarantee of lab/a is 2 GPUs short","facts":{"tenant":"lab/a","gpu":2}},"alert":true}');
INSERT INTO "events" VALUES(27,1.79831785907313418393e+09,'Decision',5,'lab/a','{"time":1798317859.0731342,"workload":5,"name":"waits","tenant":"lab/a","kind":"submitted","reason":null,"outcome":null,"replicas":0,"loans":0,"nodes":[],"online":false,"priority":"P2","waited":0.0}');
INSERT INTO "events" VALUES(28,1.79831785907313418393e+09,'Decision',6,'lab/a','{"time":1798317859.0731342,"workload":6,"name":"then","tenant":"lab/a","kind":"submitted","reason":null,"outcome":null,"replicas":0,"loans":0,"nodes":[],"online":false,"priority":"P2","waited":0.0}');
CREATE TABLE gauges (
	service BIGINT NOT NULL, 
	time DOUBLE NOT NULL, 
	load DOUBLE, 
	forecast DOUBLE, 
	capacity DOUBLE, 
	p99 DOUBLE, 
	wanted BIGINT, 
	booked BIGINT, 
	running BIGINT, 
	ready BIGINT, 
	PRIMARY KEY (service, time)
);
INSERT INTO "gauges" VALUES(4,1.79831785763828229905e+09,NULL,NULL,100.0,NULL,0,0,0,0);
CREATE TABLE lease (
	term BIGINT NOT NULL, 
	host TEXT NOT NULL, 
	seat TEXT NOT NULL, 
	sessions TEXT NOT NULL, 
	renewed_at DOUBLE, 
	PRIMARY KEY (term)
);
INSERT INTO "lease" VALUES(0,'','','',NULL);
CREATE TABLE marks (
	time DOUBLE NOT NULL, 
	kind TEXT NOT NULL, 
	tenant TEXT NOT NULL, 
	priority TEXT NOT NULL, 
	value DOUBLE NOT NULL
);
INSERT INTO "marks" VALUES(1798317857.638,'wait','lab/a','P2',0.0);
INSERT INTO "marks" VALUES(1798317857.638,'wait','lab/b','P2',0.0);
INSERT INTO "marks" VALUES(1798317857.638,'wait','lab/b','P2',0.0);
CREATE TABLE members (
	id BIGINT NOT NULL, 
	record TEXT NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE service_environments (
	service BIGINT NOT NULL, 
	revision INTEGER NOT NULL, 
	environment TEXT, 
	PRIMARY KEY (service, revision), 
	FOREIGN KEY(service) REFERENCES services (id), 
	FOREIGN KEY(environment) REFERENCES environments (digest)
);
INSERT INTO "service_environments" VALUES(4,1,'b2444abccf03181dbb8b93c7dc4f117d631b850e591d45d0986cba3bf01be842');
CREATE TABLE services (
	id BIGINT NOT NULL, 
	finished BOOLEAN NOT NULL, 
	record TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "services" VALUES(4,0,'{"id":4,"document":{"name":"bots","tenant":"lab/b","tier":"bronze","pool":null,"workdir":"/","env":{},"resources":{"gpu":0.0,"gpu_model":"","gpu_memory":null,"cpu":0.1,"memory":null,"disk":"0B","bandwidth":"0bit","custom":{}},"selector":{},"datasets":[],"version":null,"port":null,"queue":1000,"shrink_after":300.0,"image":null,"pull_secrets":[],"volumes":{},"pod":{},"profile":null,"owner":null,"account":null,"runtime_env":{},"upload":true,"archive":null,"kind":"Service","command":"sleep 600","replicas":"0..4","reserve":0,"strategy":"pack","borrow":true,"loans_only":false,"warmup":0.0,"probe":"tcp","start_timeout":600.0,"drain":10.0,"grace":30.0,"autoscale":false,"forecast":true,"scale_on":"requests","capacity":100.0,"slo":{"p99":null,"unserved":0.001},"metrics":null,"rollout":{"canary":0.0,"canary_time":300.0,"step":0.25,"step_time":30.0,"unavailable":0,"max_errors":0.01},"gateway":true,"concurrency":100,"timeout":300.0,"max_body":null,"adopt":null,"harvest":true,"whole_cores":false,"interference":{"enabled":null,"samples":null,"sigmas":null,"latency_rise":null,"cpi_rise":null,"run_queue_delay":null,"gpu_busy":null,"gpu_time":null}},"pool":"default","submitted_at":1798317857.6382823,"port":19906,"revisions":[{"number":1,"service":{"name":"bots","tenant":"lab/b","tier":"bronze","pool":null,"workdir":"/","env":{},"resources":{"gpu":0.0,"gpu_model":"","gpu_memory":null,"cpu":0.1,"memory":null,"disk":"0B","bandwidth":"0bit","custom":{}},"selector":{},"datasets":[],"version":null,"port":null,"queue":1000,"shrink_after":300.0,"image":null,"pull_secrets":[],"volumes":{},"pod":{},"profile":null,"owner":null,"account":null,"runtime_env":{},"upload":true,"archive":null,"kind":"Service","command":"sleep 600","replicas":"0..4","reserve":0,"strategy":"pack","borrow":true,"loans_only":false,"warmup":0.0,"probe":"tcp","start_timeout":600.0,"drain":10.0,"grace":30.0,"autoscale":false,"forecast":true,"scale_on":"requests","capacity":100.0,"slo":{"p99":null,"unserved":0.001},"metrics":null,"rollout":{"canary":0.0,"canary_time":300.0,"step":0.25,"step_time":30.0,"unavailable":0,"max_errors":0.01},"gateway":true,"concurrency":100,"timeout":300.0,"max_body":null,"adopt":null,"harvest":true,"whole_cores":false,"interference":{"enabled":null,"samples":null,"sigmas":null,"latency_rise":null,"cpi_rise":null,"run_queue_delay":null,"gpu_busy":null,"gpu_time":null}},"wanted":0,"crashes":0,"crashed_at":0.0,"faulty":false}],"stable":1,"last_revision":1,"rollout":null,"rolled_back":false,"loaded_version":null,"size":0,"wanted":0,"reason":null,"last_fault":null,"short":false,"start_time":0.0,"serial":0,"deleted":false,"finished_at":null}');
CREATE TABLE singletons (
	name TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "singletons" VALUES('Backend','"local"');
INSERT INTO "singletons" VALUES('ClockSetting','{"boot":"","booted_at":1798311847.1584115}');
INSERT INTO "singletons" VALUES('Discovery','{"node_type":{"kind":"NodeType","name":"4xfake","cpu":2.0,"memory":"24102Mi","disk":"251Gi","bandwidth":"0bit","gpu":4,"gpu_model":"fake","gpu_memory":"24Gi","levels":{},"custom":{},"speed":1.0,"interference":{"enabled":null,"samples":null,"sigmas":null,"latency_rise":null,"cpi_rise":null,"run_queue_delay":null,"gpu_busy":null,"gpu_time":null}},"missing_gpus":[],"uuids":[]}');
INSERT INTO "singletons" VALUES('Configuration','{"node_types":{"4xfake":{"kind":"NodeType","name":"4xfake","cpu":64.0,"memory":"1Gi","disk":"251Gi","bandwidth":"0bit","gpu":4,"gpu_model":"fake","gpu_memory":"24Gi","levels":{},"custom":{"ssd":1},"speed":1.0,"interference":{"enabled":null,"samples":null,"sigmas":null,"latency_rise":null,"cpi_rise":null,"run_queue_delay":null,"gpu_busy":null,"gpu_time":null}}},"nodes":{"local":{"type":"4xfake","pool":"default","rack":null,"labels":{"allow-co-locate":"true"}}},"pools":{},"datasets":{},"windows":{},"tenants":[{"kind":"Tenant","name":"lab/a","guarantee":[{"type":null,"pool":null,"cell":"gpu","count":2}],"pinned":null,"limit":{"gpu":4.0,"gpu_memory":null,"cpu":null,"memory":null,"disk":null,"bandwidth":null,"custom":{}},"weight":1.0,"max_priority":"P0","max_queued":null,"namespaces":[],"budget":null,"report":null},{"kind":"Tenant","name":"lab/b","guarantee":[{"type":null,"pool":null,"cell":"gpu","count":1}],"pinned":null,"limit":{"gpu":null,"gpu_memory":null,"cpu":null,"memory":null,"disk":null,"bandwidth":null,"custom":{}},"weight":2.0,"max_priority":"P0","max_queued":null,"namespaces":[],"budget":null,"report":null}],"settings":{"kind":"Settings","name":"default","lending":true,"max_loan_grace":30.0,"exit_timeout":60.0,"min_run_time":600.0,"resize_cooldown":300.0,"promote_after":14400.0,"usage_half_life":86400.0,"eviction_credit":600.0,"deadline_credit":21600.0,"max_launch_failures":3,"max_queued":200000,"sample_every":5.0,"harvest_margin":0.2,"heavy_traffic":"200000000bit","keep_off":600.0,"max_outside_gpu_share":0.2,"node_timeout":60.0,"gang_timeout":60.0,"share_account":false,"eviction_loss":600.0,"log_limit":"100Mi","history":864000000.0},"prices":{"default":{"kind":"Prices","name":"default","since":"1970-01-01T00:00:00Z","currency":"USD","gpu":{"default":"3600"},"gpu_memory":"0","cpu":"0.04","memory":"0","image":"0","dataset_cache":"0","traffic":"0","priority":{"P0":"1.5"},"loan":"1"}},"profiles":{},"grants":[]}');
INSERT INTO "singletons" VALUES('Calendar','{"events":[{"event":{"name":"raid","start":"2099-01-08 20:00","duration":7200.0,"timezone":null,"repeat":null,"kind":"Event","category":null,"lead":0.0,"hold":0.0,"services":{"bots":{"replicas":3,"version":null}},"approved":false},"applied_at":1798317857.6382823,"services":{"bots":"lab/b/bots"},"approved":null,"loaded":{}}]}');
INSERT INTO "singletons" VALUES('Governance','{"requests":{"lab/a/more":{"request":{"kind":"QuotaRequest","name":"more","tenant":"lab/a","guarantee":[],"limit":{"gpu":8.0,"gpu_memory":null,"cpu":null,"memory":null,"disk":null,"bandwidth":null,"custom":{}},"start":"2099-03-01T00:00:00Z","duration":604800.0,"reason":""},"asked_by":"(owner)","asked_at":1798317857.6382823,"state":"pending","decided_by":null,"note":"","start":null,"fault":""}},"warned":{},"reported":{}}');
INSERT INTO "singletons" VALUES('Access','{"users":{"ann":{"name":"ann","role":"member","tenant":"lab/a","account":null,"max_priority":"P2"}},"tokens":{"e1cd544f7974d9cd8be22e548f5bb80e41b8e4015ee98a7c8254d03f9d8ca9fc":{"id":"88d5934e","user":"ann","created_at":1798317858.404902,"expires_at":null}}}');
INSERT INTO "singletons" VALUES('Conditions','{"paused":false,"over_budget":[],"nodes":{"local":{"broken":false,"broken_gpus":[],"cordoned":true,"draining":false,"launch_failures":0,"outside_gpus":[],"harvest":[0,0],"reported":"ready","outside":{}}},"racks":{},"caches":{},"fetches":[]}');
INSERT INTO "singletons" VALUES('Learned','{"usage":[{"pool":"default","tenant":"lab","direct":false,"share":2.917448992112437e-7,"time":1798317857.783745},{"pool":"default","tenant":"lab/a","direct":false,"share":0.0,"time":0.0},{"pool":"default","tenant":"lab/a","direct":true,"share":4.518125014896235e-6,"time":1798317858.7646456},{"pool":"default","tenant":"lab/b","direct":false,"share":3.889931989483249e-7,"time":1798317857.783745},{"pool":"default","tenant":"lab/b","direct":true,"share":2.3339591936899495e-6,"time":1798317857.783745}],"requests":[{"pool":"default","commons":null,"gpu":1000,"gpu_memory":null,"cpu":null,"memory":null,"models":[],"weight":3.0},{"pool":"default","commons":null,"gpu":2000,"gpu_memory":null,"cpu":null,"memory":null,"models":[],"weight":1.0},{"pool":"default","commons":"","gpu":1000,"gpu_memory":null,"cpu":null,"memory":null,"models":[],"weight":3.0},{"pool":"default","commons":"","gpu":2000,"gpu_memory":null,"cpu":null,"memory":null,"models":[],"weight":1.0},{"pool":"default","commons":"lab/a","gpu":1000,"gpu_memory":null,"cpu":null,"memory":null,"models":[],"weight":1.0},{"pool":"default","commons":"lab/a","gpu":2000,"gpu_memory":null,"cpu":null,"memory":null,"models":[],"weight":1.0},{"pool":"default","commons":"lab/b","gpu":1000,"gpu_memory":null,"cpu":null,"memory":null,"models":[],"weight":2.0}],"forecasts":{},"traffic":[],"baselines":[]}');
CREATE TABLE uses (
	kind TEXT NOT NULL, 
	attempt TEXT NOT NULL, 
	start BIGINT NOT NULL, 
	"end" BIGINT, 
	credited_at BIGINT, 
	workload BIGINT NOT NULL, 
	name TEXT NOT NULL, 
	tenant TEXT NOT NULL, 
	priority TEXT NOT NULL, 
	gpu_model TEXT NOT NULL, 
	loses TEXT NOT NULL, 
	on_loan BOOLEAN NOT NULL, 
	gpu DOUBLE NOT NULL, 
	gpu_memory DOUBLE NOT NULL, 
	cpu DOUBLE NOT NULL, 
	memory DOUBLE NOT NULL, 
	image DOUBLE NOT NULL, 
	dataset_cache DOUBLE NOT NULL, 
	traffic DOUBLE NOT NULL, 
	PRIMARY KEY (kind, attempt, start)
);
INSERT INTO "uses" VALUES('held','2.1',1798317857638,1798317857784,NULL,2,'bad-0','lab/b','P2','fake','some',0,1000.0,24576.0,16000.0,256.0,0.0,0.0,0.0);
INSERT INTO "uses" VALUES('held','3.1',1798317857638,1798317857784,NULL,3,'bad-1','lab/b','P2','fake','some',0,1000.0,24576.0,16000.0,256.0,0.0,0.0,0.0);
INSERT INTO "uses" VALUES('held','1.1',1798317857638,1798317858765,NULL,1,'good','lab/a','P2','fake','some',0,1000.0,24576.0,16000.0,256.0,0.0,0.0,0.0);
CREATE TABLE workloads (
	id BIGINT NOT NULL, 
	document BIGINT NOT NULL, 
	name TEXT NOT NULL, 
	array_name TEXT, 
	tenant TEXT NOT NULL, 
	state TEXT NOT NULL, 
	deleted BOOLEAN NOT NULL, 
	record TEXT NOT NULL, 
	PRIMARY KEY (id), 
	FOREIGN KEY(document) REFERENCES documents (id)
);
INSERT INTO "workloads" VALUES(1,1,'good',NULL,'lab/a','succeeded',0,'{"id":1,"pool":"default","submitted_at":1798317857.6382823,"after":[],"array":null,"array_index":null,"online":false,"member":null,"state":"succeeded","outcome":"succeeded","exit_code":0,"reason":null,"observed":null,"started_at":1798317857.6382823,"finished_at":1798317858.7646456,"running_since":null,"run_time":1.1263632774353027,"resized_at":null,"waiting_since":1798317857.6382823,"first_since":null,"promoted":false,"shielded_until":0.0,"attempts":1,"starts":1,"evictions":0,"failures":0,"done":[],"awaits":[],"replicas":[],"kept_off":[],"guest":null,"alerted_for":null}');
INSERT INTO "workloads" VALUES(2,2,'bad-0','bad','lab/b','failed',0,'{"id":2,"pool":"default","submitted_at":1798317857.6382823,"after":[],"array":"bad","array_index":0,"online":false,"member":null,"state":"failed","outcome":"failed","exit_code":3,"reason":{"code":"failed","message":"it exited with code 3","facts":{"failures":1,"exit_code":3}},"observed":null,"started_at":1798317857.6382823,"finished_at":1798317857.783745,"running_since":null,"run_time":0.1454627513885498,"resized_at":null,"waiting_since":1798317857.6382823,"first_since":null,"promoted":false,"shielded_until":0.0,"attempts":1,"starts":1,"evictions":0,"failures":1,"done":[],"awaits":[],"replicas":[],"kept_off":[],"guest":null,"alerted_for":null}');
INSERT INTO "workloads" VALUES(3,2,'bad-1','bad','lab/b','failed',0,'{"id":3,"pool":"default","submitted_at":1798317857.6382823,"after":[],"array":"bad","array_index":1,"online":false,"member":null,"state":"failed","outcome":"failed","exit_code":3,"reason":{"code":"failed","message":"it exited with code 3","facts":{"failures":1,"exit_code":3}},"observed":null,"started_at":1798317857.6382823,"finished_at":1798317857.783745,"running_since":null,"run_time":0.1454627513885498,"resized_at":null,"waiting_since":1798317857.6382823,"first_since":null,"promoted":false,"shielded_until":0.0,"attempts":1,"starts":1,"evictions":0,"failures":1,"done":[],"awaits":[],"replicas":[],"kept_off":[],"guest":null,"alerted_for":null}');
INSERT INTO "workloads" VALUES(5,5,'waits',NULL,'lab/a','waiting',0,'{"id":5,"pool":"default","submitted_at":1798317859.0731342,"after":[],"array":null,"array_index":null,"online":false,"member":null,"state":"waiting","outcome":null,"exit_code":null,"reason":null,"observed":null,"started_at":null,"finished_at":null,"running_since":null,"run_time":0.0,"resized_at":null,"waiting_since":1798317859.0731342,"first_since":1798317859.0731342,"promoted":false,"shielded_until":0.0,"attempts":0,"starts":0,"evictions":0,"failures":0,"done":[],"awaits":[],"replicas":[],"kept_off":[],"guest":null,"alerted_for":null}');
INSERT INTO "workloads" VALUES(6,6,'then',NULL,'lab/a','waiting',0,'{"id":6,"pool":"default","submitted_at":1798317859.0731342,"after":[5],"array":null,"array_index":null,"online":false,"member":null,"state":"waiting","outcome":null,"exit_code":null,"reason":null,"observed":null,"started_at":null,"finished_at":null,"running_since":null,"run_time":0.0,"resized_at":null,"waiting_since":1798317859.0731342,"first_since":null,"promoted":false,"shielded_until":0.0,"attempts":0,"starts":0,"evictions":0,"failures":0,"done":[],"awaits":[],"replicas":[],"kept_off":[],"guest":null,"alerted_for":null}');
CREATE INDEX workloads_by_document ON workloads (document, id);
CREATE INDEX workloads_by_name ON workloads (name);
CREATE INDEX workloads_by_array ON workloads (array_name);
CREATE INDEX workloads_by_state ON workloads (state, id);
CREATE INDEX events_by_workload ON events (workload, id);
CREATE INDEX events_by_time ON events (time);
CREATE INDEX uses_by_end ON uses (kind, "end", start);
CREATE INDEX marks_by_time ON marks (kind, time);
COMMIT;
