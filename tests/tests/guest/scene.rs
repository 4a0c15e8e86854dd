//! The guest and everything around it, under the names that the manual uses.

use std::env;

use cloudtaser_rig::guest::{GUEST_ADDRESS, Guest, HOST_ADDRESS};
use cloudtaser_rig::lab::registries::BUSYBOX;
use cloudtaser_rig::lab::{Kind, Lab};
use cloudtaser_rig::process::{Daemon, search_path};
use cloudtaser_rig::shell::Shell;
use cloudtaser_rig::store::{Storage, Store};
use cloudtaser_rig::{eventually, until};
use serde_json::{Value, json};

pub use crate::checks::*;
use crate::publisher::Publisher;

pub const UPGRADE_PORT: &str = "sh /opt/cloudtaser-port/current/install.sh";
pub const UPGRADE_RELAY: &str = "sh /opt/cloudtaser-relay/current/install.sh";
/// The guest's copy of the first release, as a shell word.
pub const FOLDER: &str = "\"/srv/a release's copy\"";
pub const PATH: &str = "secret/data/shop/db";

pub struct Scene {
    pub guest: Guest,
    pub store: Store,
    pub publisher: Publisher,
    pub workstation: Shell,
    pub marker: String,
    /// What [`Scene::files`] was before anything was installed.
    pub empty_host: String,
    _lab: Daemon,
}

impl Scene {
    pub fn set_up() -> Self {
        let folder = tempfile::tempdir().unwrap().keep();
        let lab = Lab::of_kind(folder.join("lab"), Kind::Bare);
        let supervisor = lab.start_tethered().unwrap();
        lab.wait_until_ready().unwrap();
        lab.join_network().unwrap();
        let guest = Guest::start(&folder.join("guest"), 0, "").unwrap();

        let address = format!("{HOST_ADDRESS}:8200").parse().unwrap();
        let store = Store::start_at(&folder.join("store"), Storage::Raft, address).unwrap();
        let identity = store
            .authority
            .issue(&["bao.example.eu".into(), "releases.example.eu".into()])
            .unwrap();
        store.restart_with(&identity).unwrap();
        let marker = unique("marker");
        store.put(PATH, json!({ "PW": marker })).unwrap();

        let names = format!(
            "{HOST_ADDRESS} bao.example.eu releases.example.eu\n{GUEST_ADDRESS} relay.example.eu\n"
        );
        let node = lab.node().unwrap();
        node.feed("cat >> /etc/hosts", &names).unwrap();
        node.feed(
            r#"cat "$SSL_CERT_FILE" - > trusted.pem"#,
            &store.authority.pem(),
        )
        .unwrap();
        let workstation = node.with("SSL_CERT_FILE", node.folder.join("trusted.pem"));
        let publisher = Publisher::start(&workstation, &identity);
        publisher.publish_first();
        // The released CLI knows the release's images.
        let copy = r#"install -D www/cloudtaser/1.0.0/cloudtaser-cli-linux-* bin/cloudtaser-cli && printf %s "$PWD/bin:$PATH""#;
        let workstation = workstation.with("PATH", workstation.run(copy).unwrap());

        guest.wait_until_up().unwrap();
        guest.feed("cat >> /etc/hosts", &names).unwrap();
        guest
            .feed(
                "tee ca.pem >> /etc/ssl/certs/ca-certificates.crt",
                &store.authority.pem(),
            )
            .unwrap();
        // As on a hardened host.
        guest.run("echo 'tmpfs /tmp tmpfs noexec 0 0' >> /etc/fstab && mount -t tmpfs -o noexec tmpfs /tmp").unwrap();
        guest
            .run("echo 'Defaults umask=0077' > /etc/sudoers.d/umask")
            .unwrap();
        guest.copy(&publisher.served, FOLDER).unwrap();
        supply_openssl_3(&guest);
        let mut scene = Self {
            guest,
            store,
            publisher,
            workstation,
            marker,
            empty_host: String::new(),
            _lab: supervisor,
        };
        scene.empty_host = scene.files();
        scene
    }

    /// Runs a line in the guest.
    #[track_caller]
    pub fn sh(&self, line: &str) -> String {
        self.guest
            .run(line)
            .unwrap_or_else(|error| panic!("{error:#}\n{}", self.journal()))
    }

    #[track_caller]
    pub fn error_of(&self, line: &str) -> String {
        failed(self.guest.attempt(line, "").unwrap())
    }

    pub fn journal(&self) -> String {
        self.guest
            .run("journalctl -n 60 -u cloudtaser-port -u cloudtaser-relay")
            .unwrap_or_default()
    }

    /// Every file, in the places where an install could leave one, that is ours by its name.
    pub fn files(&self) -> String {
        self.sh("find /etc /opt /tmp /usr/bin /usr/local /usr/lib/sys* /usr/share/doc /var/lib /var/log \
            -path '*cloudtaser*' -o -path '/tmp/tmp.*' | sort")
    }

    pub fn property(&self, part: &str, name: &str) -> String {
        self.sh(&format!(
            "systemctl show --value -p {name} cloudtaser-{part}"
        ))
        .trim()
        .to_owned()
    }

    /// Waits until the line in `systemctl status` has `text`.
    #[track_caller]
    pub fn port_says(&self, text: &str) -> String {
        let line = eventually(text, || {
            let line = self.property("port", "StatusText");
            anyhow::ensure!(line.contains(text), "the Port says: {line}");
            Ok(line)
        });
        line.unwrap_or_else(|error| panic!("{error:#}\n{}", self.journal()))
    }

    pub fn status(&self) -> Value {
        json_of(
            self.guest
                .attempt("cloudtaser-cli source status --json", "")
                .unwrap(),
        )
    }

    pub fn keys(&self) -> String {
        self.sh("cloudtaser-port validate && cloudtaser-relay validate")
    }

    pub fn can_encrypt(&self) -> bool {
        self.guest.run("command -v systemd-creds").is_ok()
    }

    /// A new pod gets the secret, through a Port that listens nowhere.
    #[track_caller]
    pub fn delivers(&self) {
        self.port_says("store ok; 1/1 relays; 1 cluster;");
        let (pod, annotation) = (unique("app"), "--annotations secretstore.cloudtaser.io");
        let start = format!(
            "kubectl -n shop run {pod} --image {BUSYBOX} --restart Never {annotation}/inject=true \
             {annotation}/secret-paths={PATH} --command -- env"
        );
        eventually("admission", || self.workstation.run(&start)).unwrap();
        let log = || {
            self.workstation
                .run(&format!("kubectl -n shop logs {pod} -c {pod}"))
                .unwrap_or_default()
        };
        until("the secret", || log().contains(&self.marker))
            .unwrap_or_else(|_| panic!("{}\n{}", log(), self.journal()));

        // The Port opens an unconnected socket for the instant of each journal entry, and `ss` may catch that.
        eventually("no socket of the Port", || {
            let listeners =
                self.sh("ss --listening --processes --numeric --tcp --udp --unix --raw");
            let listens =
                |part| listeners.contains(&format!("pid={},", self.property(part, "MainPID")));
            anyhow::ensure!(listens("relay") && !listens("port"), "{listeners}");
            Ok(())
        })
        .unwrap();
    }
}

/// The `sh` blocks under one heading.
pub fn blocks_under(page: &str, heading: &str) -> Vec<String> {
    cloudtaser_rig::manual::blocks(page, Some(heading), "sh").unwrap()
}

/// Debian 11 stands in for hosts with its systemd and a newer OpenSSL, such as Ubuntu 22.04.
fn supply_openssl_3(guest: &Guest) {
    if guest
        .run("openssl version")
        .unwrap()
        .starts_with("OpenSSL 1.")
    {
        let bin = env::split_paths(&search_path().unwrap())
            .find(|bin| bin.to_string_lossy().contains("/openssl+"));
        guest
            .copy(bin.unwrap().parent().unwrap(), "/srv/openssl")
            .unwrap();
        guest
            .run("ln -s /srv/openssl/bin/openssl /usr/local/bin/")
            .unwrap();
    }
}
