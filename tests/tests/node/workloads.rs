//! Unchanged apps start with their secrets, and the values rest nowhere in the cluster.

use cloudtaser_rig::lab::registries::{OPEN, from_packages, push};
use serde_json::json;

use crate::support::*;

#[test]
fn every_kind_of_controller_is_served_inline_and_by_config() {
    let team = team!();
    team.put(
        "shared",
        json!({ "db_password": team.marker, "other": "x" }),
    );
    let paths = [format!("secret/data/{}/shared", team.namespace)];
    let container = |name: &str, kind: &str| {
        script(
            name,
            &if kind.ends_with("Job") {
                PROVE.into()
            } else {
                format!("{PROVE}; exec sleep inf")
            },
        )
    };
    let kinds = ["Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob"];
    team.create(&config(
        "db",
        json!({ "secretPaths": paths, "envMap": "db_password=PW", "vaultAddress": (!is_direct_run()).then_some("https://unused.example") }),
    ));
    for kind in kinds {
        // One container takes the config, and the other has annotations of its own.
        let inline = json!({ PATHS: null, format!("{PATHS}.inline"): team.path, format!("{ENV_MAP}.inline"): "" });
        let containers = [container("configured", kind), container("inline", kind)];
        team.create(&workload(
            kind,
            &team.pod(json!({ "metadata": { "annotations": inline }, "spec": { "containers": containers } })),
        ));
    }
    for (kind, container) in kinds
        .iter()
        .flat_map(|kind| [(kind, "configured"), (kind, "inline")])
    {
        team.wait_for_log(
            &format!("-l app={} -c {container} --tail -1", kind.to_lowercase()),
            &team.proof(),
        );
    }
    team.kubectl("wait --for condition=Complete job/job --timeout 90s");
    assert_has!(
        team.kubectl("get cloudtaserconfigs"),
        "PATHS",
        paths[0],
        "True"
    );
}

#[test]
fn init_containers_and_sidecars_are_served_and_each_container_gets_only_its_own() {
    let team = team!();
    let shipper_path = team.put("logs", json!({ "LOG_KEY": "for-logs" }));
    let report = "echo pw=${PW:+set} key=$LOG_KEY; ls -d /cloudtaser* 2>/dev/null; true";
    let sidecar = merged(
        script("sidecar", &format!("{report}; exec sleep inf")),
        json!({ "restartPolicy": "Always" }),
    );
    let annotations = json!({ CONTAINERS: "migrate, sidecar,app,shipper", format!("{PATHS}.shipper"): shipper_path });
    // The sidecar needs a moment to speak before the pod's end stops it.
    let app = script("app", &format!("{report}; exec sleep inf"));
    let spec = json!({
        "initContainers": [script("migrate", report), sidecar],
        "containers": [app, script("shipper", report), script("unlisted", report)],
    });
    let pod = team
        .pod(json!({ "metadata": { "name": "many", "annotations": annotations }, "spec": spec }));
    team.create(&pod);
    for (container, expected) in [
        ("migrate", "pw=set key=\n"),
        ("sidecar", "pw=set key=\n"),
        ("app", "pw=set key=\n"),
        ("shipper", "pw= key=for-logs\n"),
    ] {
        team.wait_for_log(&format!("many -c {container}"), expected);
    }
    assert_eq!(
        team.wait_for_log("many -c unlisted", "pw="),
        "pw= key=\n",
        "it has neither wrapper nor token"
    );
    let records = team.sh(r#"cat "$CLOUDTASER_LAB_AUDIT""#);
    assert_eq!(
        records.contains(r#""container":"shipper","image":"lab/busybox:1""#),
        !is_direct_run()
    );
}

/// As the official images do, each has an entrypoint script that takes its password from the environment.
pub const SERVER_FILES: &str = r#"
printf 'postgres:x:999:999::/tmp:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n' > etc/passwd
printf 'postgres:x:999:\nnogroup:x:65534:\n' > etc/group
mkdir -p var/log/nginx srv && echo welcome > srv/index.html
cat > etc/nginx/nginx.conf <<'END'
pid /tmp/pid; error_log stderr; events {}
http {
  access_log off; client_body_temp_path /tmp/a; proxy_temp_path /tmp/b; fastcgi_temp_path /tmp/c; uwsgi_temp_path /tmp/d; scgi_temp_path /tmp/e;
  server { listen 8080; root /srv; auth_basic site; auth_basic_user_file /tmp/users; }
}
END
cat > start-nginx <<'END'
#!/bin/sh -e
echo "user:$(printf %s "$SITE_PASSWORD" | mkpasswd -m sha256 -P 0)" > /tmp/users
exec "$@"
END
cat > start-postgres <<'END'
#!/bin/sh -e
echo "$POSTGRES_PASSWORD" | initdb --no-sync --auth scram-sha-256 --pwfile /proc/self/fd/0 -D /tmp/data
echo 'host all all all scram-sha-256' >> /tmp/data/pg_hba.conf
exec "$@"
END
chmod +x start-nginx start-postgres && ln -s "$(ls usr/lib/postgresql)" usr/lib/postgresql/current
"#;

#[test]
fn nginx_and_postgresql_run_unmodified_and_no_value_rests_anywhere() {
    // So it comes after the tests that share the lab, and also searches what they have left.
    let team = team!(alone);
    let path = "PATH=/usr/lib/postgresql/current/bin:/usr/sbin:/bin";
    let mut image = from_packages("servers", SERVER_FILES, json!({})).unwrap();
    for (name, entrypoint, cmd, stop) in [
        (
            "nginx",
            "/start-nginx",
            json!(["nginx", "-g", "daemon off;"]),
            "SIGQUIT",
        ),
        (
            "postgres",
            "/start-postgres",
            json!(["postgres", "-D", "/tmp/data", "-h", "*", "-k", "/tmp"]),
            "SIGINT",
        ),
    ] {
        image.config = json!({ "Entrypoint": [entrypoint], "Cmd": cmd, "Env": [path], "User": "999", "StopSignal": stop });
        push(
            &team,
            std::slice::from_ref(&image),
            &format!("{OPEN}/debian/servers:{name}"),
        )
        .unwrap();
    }
    for (name, variable, port) in [
        ("nginx", "SITE_PASSWORD", 8080),
        ("postgres", "POSTGRES_PASSWORD", 5432),
    ] {
        let probe = json!({ "tcpSocket": { "port": port }, "periodSeconds": 1 });
        let container = json!({ "name": name, "image": format!("{OPEN}/debian/servers:{name}"), "readinessProbe": probe });
        let metadata = json!({ "name": name, "labels": { "app": name }, "annotations": { ENV_MAP: format!("PW={variable}") } });
        team.create(&team.pod(
            json!({ "metadata": metadata, "spec": { "containers": [container], "terminationGracePeriodSeconds": 90 } }),
        ));
        team.kubectl(&format!("expose pod {name} --port {port}"));
    }
    let query = r#"
        until psql -h postgres -U postgres -Atc "select 'logged' || ' in'"; do sleep 0.5; done
        PGPASSWORD=wrong psql -h postgres -U postgres -c '' 2>&1
        ask() { { printf 'GET / HTTP/1.0\r\nAuthorization: Basic %s\r\n\r\n' "`printf user:%s "$1" | base64`"; sleep 1; } | nc nginx 8080; }
        until ask "$PGPASSWORD" | grep welcome; do sleep 0.5; done
        ask wrong | head -1; exec sleep inf"#;
    let client = merged(
        script("client", query),
        json!({ "image": format!("{OPEN}/debian/servers:postgres") }),
    );
    team.create(&team.pod(json!({ "metadata": { "name": "client", "annotations": { ENV_MAP: "PW=PGPASSWORD" } }, "spec": { "containers": [client] } })));
    assert_has!(
        team.wait_for_log("client -c client", "401"),
        "logged in",
        "password authentication failed",
        "welcome"
    );

    // A plain variable shows that the search covers etcd, the runtime's records and the logs.
    let plain = unique("plain");
    let control = merged(
        script("app", "echo $PLAIN; exec sleep inf"),
        json!({ "env": [{ "name": "PLAIN", "value": plain }] }),
    );
    team.create(
        &team
            .pod(json!({ "metadata": { "name": "control" }, "spec": { "containers": [control] } })),
    );
    team.wait_for_log("control -c app", &plain);
    assert_has!(
        team.files_on_the_node_with(&plain),
        "/etcd/",
        "/var/lib/containerd/",
        "/run/containerd/",
        "/var/log/pods/"
    );
    assert_eq!(team.files_on_the_node_with(&team.marker), "");
    assert_eq!(files_with(&team.lab.folder, &team.marker), [""; 0]);
    assert!(
        !team
            .sh("kubectl get all,events,secrets,configmaps,cloudtaser -A -o yaml")
            .contains(&team.marker)
    );

    // Each image's own stop signal reaches its server, long before the grace period ends.
    team.kubectl("delete pod nginx postgres --timeout 60s");
}

#[test]
fn a_pod_with_other_resolvers_keeps_them_and_gets_its_secrets() {
    let team = team!();
    let own = json!({ "dnsPolicy": "None", "dnsConfig": { "nameservers": ["10.88.255.254"] } });
    for spec in [
        json!({ "hostNetwork": true }),
        json!({ "dnsPolicy": "Default" }),
        own,
    ] {
        let pod = team.complete(&team.pod(json!({ "spec": spec })));
        assert_eq!(team.output(&pod, "app"), team.proof());
        assert_ne!(
            team.get(&format!("pod {pod}"))["spec"]["dnsPolicy"],
            "ClusterFirstWithHostNet"
        );
    }
}
