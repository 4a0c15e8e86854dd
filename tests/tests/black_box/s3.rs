//! The S3 proxy, between real clients and a real backend. The boto3 programs are in `tests/s3/`.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use cloudtaser_rig::certificates::Authority;
use cloudtaser_rig::process::build_folder;
use cloudtaser_rig::s3::{Backend, Garage, Minio, S3Proxy};
use cloudtaser_rig::shell::Shell;
use cloudtaser_rig::{free_port, until};
use serde_json::json;

use crate::support::{Rig, error_of, files_with, unique};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const KEY: &str = "transit/keys/shop";
const PATHS: [&str; 2] = ["secret/data/s3", KEY];
const OPERATIONS: &str = r#"python-with-boto3 "$SOURCE/tests/s3/operations.py""#;
/// Files of many sizes and odd names, of which one takes several parts.
const MAKE_FILES: &str = "mkdir -p in/sub && : > in/empty && echo a-telling-line > 'in/sub/a b+é' && \
    head -c 70000 /dev/urandom > in/frames && head -c 20000001 /dev/urandom > in/parts";

struct Scene {
    proxy: S3Proxy,
    /// Where the proxy's commands run.
    host: Shell,
    backend: Backend,
    rig: Rig,
}

fn shared() -> &'static Scene {
    static SHARED: LazyLock<Scene> = LazyLock::new(|| Scene::new(""));
    &SHARED
}

impl Scene {
    fn new(options: &str) -> Self {
        let rig = Rig::new().polling_each_second();
        let backend = Minio::start(&rig.folder.path().join("minio"), &["demo"]).unwrap();
        Self::in_front_of(backend, rig, options)
    }

    fn in_front_of(backend: Backend, rig: Rig, options: &str) -> Self {
        rig.eu.admin.run("bao secrets enable transit").unwrap();
        rig.store.put(PATHS[0], backend.credentials()).unwrap();
        rig.source(&format!("grant prod shop/s3 {}", PATHS.join(" ")));
        let host = S3Proxy::host(
            &rig.folder.path().join("pod"),
            &rig.operator,
            "shop/s3",
            &backend,
            PATHS,
        )
        .unwrap();
        Self {
            proxy: S3Proxy::start(&host, options).unwrap(),
            host,
            backend,
            rig,
        }
    }

    fn client_of(&self, proxy: &S3Proxy) -> Shell {
        let shell = Shell::new("client", &self.rig.folder.path().join(unique("client"))).unwrap();
        self.with_variables(&shell, proxy)
    }

    fn with_variables(&self, shell: &Shell, proxy: &S3Proxy) -> Shell {
        let variables = proxy
            .variables()
            .into_iter()
            .chain(self.backend.variables());
        variables.fold(shell.with("SOURCE", SOURCE), |shell, (name, value)| {
            shell.with(name, value)
        })
    }

    fn client(&self) -> Shell {
        self.client_of(&self.proxy)
    }

    /// Runs a line that has the names of `common.py`, and gives its output or its error.
    fn python(&self, line: &str) -> String {
        let ran = self
            .client()
            .with("LINE", line)
            .attempt(
                r#"cd "$SOURCE/tests/s3" && python-with-boto3 -c "from common import *; $LINE""#,
                "",
            )
            .unwrap();
        ran.stdout + &ran.stderr
    }

    fn try_operations(&self, cases: &str) {
        let other = S3Proxy::start(&self.host, "").unwrap();
        let client = other
            .variables()
            .into_iter()
            .fold(self.client(), |shell, (name, value)| {
                shell.with(&format!("OTHER_{name}"), value)
            });
        client.run(&format!("{OPERATIONS} {cases}")).unwrap();
    }

    fn try_encrypt_under(&self, program: &str) {
        let line = format!(
            r#"python-with-boto3 "$SOURCE/tests/s3/{program}" cloudtaser-s3-proxy encrypt"#
        );
        self.with_variables(&self.host, &self.proxy)
            .run(&line)
            .unwrap();
    }

    fn try_rclone_and_restic(&self) {
        let client = self
            .client()
            .with("RESTIC_PASSWORD", "x")
            .with("BUCKET", unique("tools"));
        let remote = r#":s3,provider=Other,env_auth,endpoint=\"$AWS_ENDPOINT_URL\":$BUCKET"#;
        let sync = format!("rclone sync -v --s3-upload-cutoff 10M in {remote} 2>&1");
        client.run(&format!("{MAKE_FILES} && {sync}")).unwrap();
        assert_has!(client.run(&sync).unwrap(), "There was nothing to transfer");
        client
            .run(&format!(
                "rclone check in {remote} && rclone check --download in {remote}"
            ))
            .unwrap();
        client
            .run(r#"export RESTIC_REPOSITORY=s3:$AWS_ENDPOINT_URL/$BUCKET/restic
                restic init && restic backup in && restic check --read-data && restic restore latest --target out && diff -r in out/in"#)
            .unwrap();
    }
}

#[test]
fn boto3_finds_the_s3_that_it_expects() {
    shared().try_operations(
        "objects parts versions_tags_and_conditional_writes signatures forms leading_slashes",
    );
}

#[test]
fn no_unverified_byte_is_read_and_a_failed_upload_changes_nothing() {
    shared()
        .client()
        .run(&format!("{OPERATIONS} tampering failed_uploads"))
        .unwrap();
    assert_has!(
        shared().proxy.daemon.log(),
        "it was altered",
        "is not encrypted"
    );
}

#[test]
fn rclone_and_restic_work_unchanged() {
    shared().try_rclone_and_restic();
}

#[test]
#[ignore = "needs --full"]
fn another_backend_works_too() {
    let rig = Rig::new();
    let scene = Scene::in_front_of(
        Garage::start(&rig.folder.path().join("garage")).unwrap(),
        rig,
        "",
    );
    scene.try_operations("objects parts tampering failed_uploads");
    scene.try_rclone_and_restic();
    assert_has!(scene.python("proxy.create_bucket(Bucket='old'); backend.put_object(Bucket='old', Key='k'); print('made')"), "made");
    assert_has!(
        error_of(&scene.host, "cloudtaser-s3-proxy encrypt old"),
        "does not honour If-Match"
    );
    assert_has!(
        scene
            .host
            .run("cloudtaser-s3-proxy encrypt old --no-other-writers")
            .unwrap(),
        "Wrote 1 of 1"
    );
}

/// Over TLS, SDKs send their checksums behind the content.
#[test]
fn the_aws_cli_works_over_tls_with_access_keys_from_the_store() {
    let scene = shared();
    let (authority, port, metrics_port) = (Authority::new().unwrap(), free_port(), free_port());
    let identity = authority.issue(&["localhost".into()]).unwrap();
    let secret_key = unique("a-long-secret-key");
    scene
        .rig
        .store
        .put(
            "secret/data/tls",
            json!({ "tls.crt": identity.certificate, "tls.key": identity.key }),
        )
        .unwrap();
    scene
        .rig
        .store
        .put("secret/data/clients", json!({ "backup": secret_key }))
        .unwrap();
    scene
        .rig
        .source("grant prod shop/s3 secret/data/tls secret/data/clients");
    let line = format!(
        "cloudtaser-s3-proxy serve --port {port} --metrics-port {metrics_port} --clients secret/data/clients --tls secret/data/tls"
    );
    let proxy = scene.host.daemon_line("with-tls", &line).unwrap();
    proxy.wait_for_log("is listening", 1).unwrap();

    let client = scene
        .client()
        .with("AWS_ENDPOINT_URL", format!("https://localhost:{port}"))
        .with("AWS_CA_BUNDLE", "ca.pem");
    let client = client
        .with("AWS_ACCESS_KEY_ID", "backup")
        .with("AWS_SECRET_ACCESS_KEY", &secret_key);
    fs::write(client.folder.join("ca.pem"), authority.pem()).unwrap();
    client.run(&format!("{MAKE_FILES} && aws s3 sync in s3://demo/cli && aws s3 sync s3://demo/cli out && diff -r in out")).unwrap();
    assert_eq!(client.run("aws s3 sync in s3://demo/cli").unwrap(), "");
    client.run("aws s3 mv s3://demo/cli/parts s3://demo/moved && aws s3 cp s3://demo/moved - | cmp - in/parts").unwrap();
    for algorithm in ["CRC32C", "SHA512", "XXHASH64", "XXHASH3", "XXHASH128"] {
        let put = format!(
            "aws s3api put-object --bucket demo --key sum --body in/frames --checksum-algorithm {algorithm}"
        );
        assert_has!(client.run(&put).unwrap(), format!("Checksum{algorithm}"));
    }
    // The same line, sent past the proxy, shows that the search can find it.
    let send_past =
        r"backend.put_object(Bucket=new_bucket(backend), Key='plain', Body=b'a-telling-line\n')";
    assert_eq!(scene.python(send_past), "");
    let in_the_clear = files_with(&scene.backend.shell.folder, "a-telling-line");
    assert!(
        matches!(&in_the_clear[..], [only] if only.ends_with("/plain/xl.meta")),
        "{in_the_clear:?}"
    );
    let metrics = reqwest::blocking::get(format!("http://127.0.0.1:{metrics_port}/metrics"))
        .unwrap()
        .text()
        .unwrap();
    assert_has!(
        metrics,
        r#"cloudtaser_s3_requests_total{operation="CopyPart",status="200"} 3"#
    );

    scene
        .rig
        .store
        .put("secret/data/clients", json!({ "another": secret_key }))
        .unwrap();
    proxy.wait_for_log("took a new value", 1).unwrap();
    assert_has!(
        client.attempt("aws s3 ls", "").unwrap().stderr,
        "InvalidAccessKeyId"
    );
    assert!(!proxy.log().contains(&secret_key) && !proxy.log().contains(&scene.backend.secret_key));
}

#[test]
fn random_operations_give_what_a_plain_bucket_does_though_the_proxy_is_killed() {
    let scene = shared();
    let proxy = S3Proxy::start(&scene.host, "").unwrap();
    let client = scene.client_of(&proxy);
    let mut run = client
        .command(r#"python-with-boto3 "$SOURCE/tests/s3/random_operations.py" 1 120"#)
        .spawn()
        .unwrap();
    let mut chance = fastrand::Rng::with_seed(1);
    while run.try_wait().unwrap().is_none() {
        // The time runs by the proxy's own work, so on any machine it dies in the middle of some.
        let fatal = proxy.daemon.cpu_time().unwrap() + Duration::from_millis(chance.u64(50..400));
        until("the proxy to work", || {
            proxy.daemon.cpu_time().unwrap() >= fatal || run.try_wait().unwrap().is_some()
        })
        .unwrap();
        proxy.daemon.kill();
        proxy.daemon.restart().unwrap();
        proxy.wait_until_it_listens().unwrap();
    }
    assert!(run.wait().unwrap().success());
}

#[test]
fn encrypting_a_bucket_loses_no_write_that_comes_meanwhile() {
    shared().try_encrypt_under("beside_a_rewrite.py");
}

#[test]
fn a_rewrite_that_is_killed_goes_on_at_its_next_run() {
    shared().try_encrypt_under("stopped_rewrite.py");
}

#[test]
fn a_rewrite_says_that_earlier_versions_stay_or_that_it_cannot_tell() {
    let scene = Scene::new("");
    let encrypt = || {
        scene
            .host
            .run("cloudtaser-s3-proxy encrypt demo 2>&1")
            .unwrap()
    };
    assert!(!encrypt().contains("versions"));

    scene.python("backend.put_bucket_versioning(Bucket='demo', VersioningConfiguration={'Status': 'Enabled'})");
    assert_has!(encrypt(), "The bucket keeps versions");

    let narrow = scene.python("print(backend_credentials_without('s3:GetBucketVersioning', 's3:ListBucketMultipartUploads'))");
    scene.rig.store.put(PATHS[0], narrow).unwrap();
    assert_has!(
        encrypt(),
        "Cannot tell whether the bucket keeps versions",
        "Cannot list the bucket's unfinished uploads"
    );
}

#[test]
fn a_key_is_made_safely_rotates_and_opens_objects_without_the_product() {
    let scene = Scene::new("--key-lifetime 10s");
    let (rig, admin) = (&scene.rig, &scene.rig.eu.admin);
    let key = rig.store.admin("GET", KEY, "").unwrap()["data"].take();
    assert_eq!(
        [
            &key["derived"],
            &key["exportable"],
            &key["deletion_allowed"]
        ],
        [true, false, false]
    );
    assert_has!(rig.source("grants export"), KEY);
    admin.run("bao write -f transit/keys/underived").unwrap();
    assert_has!(
        rig.source_error("grant prod shop/s3 transit/keys/underived"),
        "lacks derived=true"
    );
    let start_with = |key: &str| {
        error_of(
            &scene.host,
            &format!("cloudtaser-s3-proxy rekey demo --key {key}"),
        )
    };
    assert_has!(
        start_with("transit/keys/underived"),
        "denied",
        "source grant"
    );
    rig.source("grant prod shop/s3 'transit/keys/under*'");
    assert_has!(
        start_with("transit/keys/underived"),
        "no symmetric key with derived=true"
    );

    let write = "proxy.put_object(Bucket='demo', Key='small', Body=data(9), Metadata={'a': 'b'}); upload_in_parts('demo', 'big', {2: data(5 * MIB), 4: data(7)})";
    let check = "print(read('demo', 'small') == data(9), read('demo', 'big') == data(5 * MIB) + data(7), proxy.head_object(Bucket='demo', Key='small')['Metadata'])";
    let is_whole = "True True {'a': 'b'}\n";
    assert_eq!(scene.python(&format!("{write}; {check}")), is_whole);
    let record = rig
        .eu
        .audit()
        .unwrap()
        .into_iter()
        .rfind(|record| record["result"] == "allowed" && record["event"] == "transit")
        .unwrap();
    assert_eq!(
        record["data_key"],
        json!({ "operation": "new", "context": "s3:demo", "key_version": 1 })
    );

    let folder = admin.folder.display();
    scene.python(&format!("backend.download_file('demo', 'big', '{folder}/stored'); open('{folder}/content', 'wb').write(data(5 * MIB) + data(7))"));
    admin.run(&format!("python-with-boto3 {SOURCE}/scripts/recover_object.py stored > recovered && cmp recovered content")).unwrap();

    admin.run(&format!("bao write -f {KEY}/rotate")).unwrap();
    let write_new =
        "proxy.put_object(Bucket='demo', Key='new'); print(read('demo', 'new', backend))";
    until("new objects to be under version 2", || {
        scene.python(write_new).contains("vault:v2:")
    })
    .unwrap();
    assert_has!(scene.python("proxy.copy_object(Bucket='demo', Key='copy', CopySource='demo/small'); print(read('demo', 'copy', backend))"), "vault:v2:");
    let retire_below = |version| {
        admin
            .run(&format!(
                "bao write {KEY}/config min_decryption_version={version}"
            ))
            .unwrap()
    };
    retire_below(2);
    until("version 1 to be retired", || {
        scene.python(check).contains("no longer unwraps")
    })
    .unwrap();
    retire_below(1);
    assert_has!(
        scene
            .host
            .run("cloudtaser-s3-proxy rekey demo --dry-run")
            .unwrap(),
        "big\nsmall\nWould write 2 of 4"
    );
    assert_has!(
        scene.host.run("cloudtaser-s3-proxy rekey demo").unwrap(),
        "Wrote 2 of 4"
    );
    retire_below(2);
    assert_has!(
        scene.host.run("cloudtaser-s3-proxy rekey demo").unwrap(),
        "Wrote 0 of 4"
    );
    assert_eq!(scene.python(check), is_whole);
}

#[test]
fn an_outage_is_ridden_out_and_a_withdrawal_stops_reads() {
    let scene = Scene::new("");
    let hasty = S3Proxy::start(&scene.host, "--key-lifetime 5s").unwrap();
    let rig = &scene.rig;
    let round_trip =
        "proxy.put_object(Bucket='demo', Key='k', Body=b'content'); print(read('demo', 'k'))";
    assert_has!(scene.python(round_trip), "b'content'");
    let read_line = r#"cd "$SOURCE/tests/s3" && python-with-boto3 -c "from common import *; print(read('demo', 'k'))" 2>&1"#;
    let hasty_reads = |words: &str| {
        until(words, || {
            scene
                .client_of(&hasty)
                .attempt(read_line, "")
                .unwrap()
                .stdout
                .contains(words)
        })
        .unwrap()
    };
    hasty_reads("b'content'");

    rig.port.stop().unwrap();
    hasty_reads("ServiceUnavailable");
    assert_has!(scene.python(round_trip), "b'content'");
    rig.port.restart().unwrap();
    hasty_reads("b'content'");

    let client = scene.client_of(&hasty);
    std::thread::scope(|scope| {
        let download = scope.spawn(|| {
            client.run(r#"timeout 120 python-with-boto3 "$SOURCE/tests/s3/held_download.py" begun"#)
        });
        until("the download to begin", || {
            client.folder.join("begun").exists() || download.is_finished()
        })
        .unwrap();
        rig.source("clusters suspend prod");
        download.join().unwrap().unwrap();
    });
    hasty_reads("AccessDenied");
    rig.source("clusters resume prod");
    hasty_reads("b'content'");
    rig.source(&format!("grants remove prod shop/s3 {KEY}"));
    hasty_reads("AccessDenied");
    assert_has!(
        scene
            .client_of(&hasty)
            .attempt(
                &read_line.replace(
                    "read('demo', 'k')",
                    "proxy.delete_object(Bucket='demo', Key='k')"
                ),
                ""
            )
            .unwrap()
            .stdout,
        "AccessDenied"
    );
    assert!(
        !rig.eu
            .admin
            .run("bao policy read cloudtaser.prod.shop.s3")
            .unwrap()
            .contains("transit")
    );
}

#[test]
fn the_demo_gives_a_command_the_proxy_and_its_backend() {
    let line = "from common import *; proxy.put_object(Bucket='demo', Key='k', Body=b'marker'); print(read('demo', 'k'), b'marker' in read('demo', 'k', backend))";
    let output = Command::new(build_folder().unwrap().join("cloudtaser-rig"))
        .args(["demo", "--s3", "--", "python-with-boto3", "-c", line])
        .env("PATH", cloudtaser_rig::process::search_path().unwrap())
        .current_dir(format!("{SOURCE}/tests/s3"))
        .output()
        .unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "b'marker' False\n",
        "{output:?}"
    );
}
