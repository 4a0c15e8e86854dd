//! The installer's script as text, and the release's arguments. `tests/guest/` runs them.

use std::fs;

use cloudtaser_protocol::SecretKey;
use cloudtaser_rig::shell::Shell;
use tempfile::TempDir;

use crate::support::error_of;

const PRINT: &str = "cloudtaser-cli source install relay --type=linux --dry-run";

fn publisher() -> (TempDir, Shell) {
    let folder = TempDir::new().unwrap();
    let shell = Shell::new("publisher", folder.path()).unwrap();
    shell
        .run("openssl genpkey -algorithm ed25519 -out key && openssl pkey -in key -pubout -out pem")
        .unwrap();
    (folder, shell)
}

#[test]
fn hostile_text_in_any_option_is_refused_or_stays_text() {
    let (_folder, shell) = publisher();
    let key = SecretKey::generate().public().to_string();
    let sound = [
        ("release-url", "https://r.example"),
        ("release-key", "pem"),
        ("version", "1.2.3"),
        ("tenant", "eu"),
        ("port-key", &key),
        ("address", "r.example:4433"),
        ("listen", "[::]:4433"),
    ];
    let texts = [
        "$(touch owned)",
        "`touch owned`",
        "';touch owned;'",
        "\";touch owned;\"",
        "\ntouch owned",
        "\\",
        " é&|*",
    ];
    let mut accepted = 0;
    for ((name, value), text) in sound
        .iter()
        .flat_map(|option| texts.map(|text| (option, text)))
    {
        let hostile = format!("{value}{text}x");
        let others = sound
            .iter()
            .filter(|(other, _)| other != name)
            .map(|(name, value)| format!(" '--{name}={value}'"));
        let line = format!("{PRINT} --{name} \"$TEXT\"{}", others.collect::<String>());
        let ran = shell.with("TEXT", &hostile).attempt(&line, "").unwrap();
        if ran.status == Some(0) {
            let (settings, _) = ran.stdout.split_once("usage()").unwrap();
            assert_eq!(
                shell
                    .feed("sh", &format!("{settings} printf %s \"$url\""))
                    .unwrap(),
                hostile,
                "{name}"
            );
            accepted += 1;
        } else {
            assert!(
                matches!(ran.status, Some(1 | 2)) && ran.stdout.is_empty(),
                "{ran:?}"
            );
        }
    }
    assert_eq!(
        (accepted, shell.folder.join("owned").exists()),
        (texts.len() - 1, false)
    );
}

#[test]
fn a_key_as_people_save_it_gives_the_same_script_and_each_mistake_is_named() {
    let (_folder, shell) = publisher();
    let print = |key: &str| format!("{PRINT} --release-url https://r.example --release-key {key}");
    let pem = fs::read_to_string(shell.folder.join("pem")).unwrap();
    fs::write(
        shell.folder.join("saved"),
        format!("\u{feff}\r\n {}", pem.replace('\n', " \r\n\r\n")),
    )
    .unwrap();
    let script = shell.run(&print("pem")).unwrap();
    assert_eq!(shell.run(&print("saved")).unwrap(), script);
    assert_has!(script, pem.lines().nth(1).unwrap());
    assert_has!(
        shell.feed("sh -s -- --help", &script).unwrap(),
        "--tenant",
        "--allow-downgrade"
    );

    assert_has!(
        error_of(&shell, &print("key")),
        "not an Ed25519 public key",
        "-pubout"
    );
    assert_has!(error_of(&shell, PRINT), "knows no release", "--release-key");
    assert_has!(
        error_of(
            &shell,
            "cloudtaser-cli source install port --type=kubernetes --purge"
        ),
        "are for --type=linux"
    );
    assert_has!(
        error_of(
            &shell,
            &(print("pem").replace("relay", "port") + " --listen 0.0.0.0:1")
        ),
        "are for a relay"
    );

    let release = "cloudtaser-release out --url https://r.example --key";
    shell.run(&format!("{release} key")).unwrap();
    assert_has!(
        error_of(&shell, &format!("{release} pem")),
        "not an Ed25519 private key"
    );
    assert_has!(
        error_of(&shell, &format!("{release} key --version 1.2")),
        "three numbers"
    );
    shell
        .run("mkdir out && echo '# cloudtaser-manifest-1 1.10.0' > out/manifest.txt")
        .unwrap();
    assert_has!(
        error_of(&shell, &format!("{release} key --version 1.9.0")),
        "already has 1.10.0"
    );
}
