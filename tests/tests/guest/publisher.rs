//! Someone who signs releases and serves them over HTTPS.

use std::fs;
use std::path::PathBuf;

use cloudtaser_rig::certificates::Identity;
use cloudtaser_rig::guest::HOST_ADDRESS;
use cloudtaser_rig::lab::registries::OPEN;
use cloudtaser_rig::process::Daemon;
use cloudtaser_rig::release;
use cloudtaser_rig::shell::Shell;

use crate::scene::blocks_under;

pub const URL: &str = "https://releases.example.eu/cloudtaser";

/// Python's static file server. It drops the connection halfway through a file that has a `.cut` beside it.
const SERVER: &str = "
import http.server, os, ssl, sys
class Handler(http.server.SimpleHTTPRequestHandler):
    def copyfile(self, source, out):
        content = source.read()
        out.write(content[:len(content) // 2] if os.path.exists(source.name + '.cut') else content)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain('tls.pem', 'tls.key')
os.chdir('www')
server = http.server.ThreadingHTTPServer((sys.argv[1], 443), Handler)
server.socket = tls.wrap_socket(server.socket, server_side=True)
print('serving', flush=True)
server.serve_forever()
";

pub struct Publisher {
    /// In the lab, at the publisher's folder.
    pub shell: Shell,
    pub served: PathBuf,
    _server: Daemon,
}

impl Publisher {
    /// It has the keys `first`, `next` and `strangers`.
    pub fn start(in_lab: &Shell, identity: &Identity) -> Self {
        let shell = in_lab.for_cargo();
        release::gather_programs(&shell).unwrap();
        let prepare = r#"set -e; mkdir www
            for key in first next strangers; do
              openssl genpkey -algorithm ed25519 -out $key.key && openssl pkey -in $key.key -pubout -out $key.pem
            done"#;
        shell.run(prepare).unwrap();
        fs::write(shell.folder.join("tls.pem"), &identity.certificate).unwrap();
        fs::write(shell.folder.join("tls.key"), &identity.key).unwrap();
        let server = shell
            .daemon("www", &["python3", "-c", SERVER, HOST_ADDRESS])
            .unwrap();
        server.wait_for_log("serving", 1).unwrap();
        Self {
            served: shell.folder.join("www/cloudtaser"),
            shell,
            _server: server,
        }
    }

    pub fn publish_first(&self) {
        self.release(&format!(
            "programs --version 1.0.0 --key first.key --next-key next.pem --registry {OPEN}/release"
        ));
        // The archives are what the guide says. Neither they nor the agent are for this guest.
        let images = format!(
            "set -e; cd www/cloudtaser\n{}rm -f 1.0.0/*.tar 1.0.0/*agent*",
            blocks_under("guides/releases.md", "Images")[0]
        );
        let images = images
            .replace("1.2.3", "1.0.0")
            .replace("registry.example.com", OPEN);
        self.shell
            .run(&images.replace("skopeo", "skopeo --insecure-policy"))
            .unwrap();
    }

    pub fn publish(&self, version: &str, key: &str) {
        self.release(&format!("programs --version {version} --key {key}.key"));
    }

    /// A release whose Port accepts any settings, and then does `instead_of_running`.
    pub fn publish_broken(&self, version: &str, instead_of_running: &str) {
        let port = format!("#!/bin/sh\n[ \"$1\" = run ] || exit 0\n{instead_of_running}\nexit\n");
        self.shell
            .feed(
                "rm -rf broken && cp -r programs broken && cat > broken/cloudtaser-port",
                &port,
            )
            .unwrap();
        self.release(&format!("broken --version {version} --key next.key"));
    }

    fn release(&self, options: &str) {
        self.shell
            .run(&format!(
                "cloudtaser-release --url {URL} www/cloudtaser --programs {options}"
            ))
            .unwrap();
    }

    /// Runs `check` while the served file has one byte flipped.
    pub fn with_flipped_byte(&self, name: &str, check: impl FnOnce()) {
        let (file, sound) = (
            self.served.join(name),
            fs::read(self.served.join(name)).unwrap(),
        );
        let mut flipped = sound.clone();
        flipped[sound.len() / 2] ^= 1;
        fs::write(&file, flipped).unwrap();
        check();
        fs::write(&file, sound).unwrap();
    }

    pub fn with_download_cut(&self, name: &str, check: impl FnOnce()) {
        let marker = self.served.join(name).with_added_extension("cut");
        fs::write(&marker, "").unwrap();
        check();
        fs::remove_file(marker).unwrap();
    }
}
