//! `scripts/demo`: one secret from a real store, or the S3 proxy, for one command.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use cloudtaser_host::files;
use cloudtaser_protocol::{POD_TOKEN_AUDIENCE, random_bytes, text};
use cloudtaser_rig::kubernetes::Kubernetes;
use cloudtaser_rig::operator::DEFAULT_NAMESPACE;
use cloudtaser_rig::process::{TOOLS_VARIABLE, static_wrapper, tethered};
use cloudtaser_rig::s3::{Backend, Minio, S3Proxy};
use cloudtaser_rig::shell::{narrate, start_narrating};
use cloudtaser_rig::store::{Storage, Store};
use cloudtaser_rig::system::{Plan, System};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};
use serde_json::json;
use serde_json::value::RawValue;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

/// In a KV v1 mount, which keeps every digit of a number. KV v2 rounds integers past 2^53.
const PATH: &str = "kv/shop/db";
const WORKLOAD: &str = "shop/web";
const S3_PATHS: [&str; 2] = ["kv/shop/s3", "transit/keys/shop"];

/// The command, and the daemons that run for it.
type Prepared = (Command, Option<(S3Proxy, Backend)>);

#[derive(clap::Args)]
pub struct Arguments {
    /// A JSON object to store as the secret [default: a made-up one]
    #[arg(long, value_name = "FILE.json")]
    secrets: Option<PathBuf>,
    /// In place of a secret: start MinIO and the S3 proxy, with a bucket `demo`. Give this option first
    #[arg(long, requires = "command", conflicts_with = "secrets")]
    s3: bool,
    /// What to run with the secret's fields in its environment [default: print them]
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let (secret, fields) = read_secret(arguments.secrets.as_deref())?;
    // Caught from here on, so that the daemons and the folder are always cleaned up.
    let mut signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    let folder = tempfile::Builder::new()
        .prefix("cloudtaser-demo-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir()?;
    set_child_subreaper(Some(getpid()))?;
    start_narrating();
    let command = if arguments.command.is_empty() {
        print_fields(&fields)
    } else {
        arguments.command
    };
    let started = link(folder.path()).and_then(|system| {
        let prepared = if arguments.s3 {
            with_s3_proxy(&system, folder.path(), command)
        } else {
            with_secret(&system, &secret, command)
        };
        Ok((prepared?, system))
    });
    if let Some(signal) = signals.pending().find(|signal| *signal != SIGCHLD) {
        return Ok(128 + signal as u8);
    }
    let ((mut command, for_s3), system) = started?;
    let mut child = command.env_remove(TOOLS_VARIABLE).spawn()?;
    let on_terminal = File::open("/dev/tty")
        .is_ok_and(|tty| rustix::termios::tcgetpgrp(tty) == Ok(rustix::process::getpgrp()));
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        // A terminal sends its own Ctrl-C to the child too.
        let ours = |signal: &i32| {
            *signal != SIGCHLD && !(on_terminal && [SIGINT, SIGQUIT].contains(signal))
        };
        for signal in signals
            .wait()
            .filter(ours)
            .filter_map(Signal::from_named_raw)
        {
            kill_process(Pid::from_child(&child), signal)?;
        }
    };

    if let Some(record) = system
        .eu
        .audit()?
        .iter()
        .rfind(|record| record["event"] == "delivery" || record["event"] == "transit")
    {
        narrate(&format!("5. The Port's audit record:\n  {record}"));
    }
    drop((for_s3, system));
    end_orphans()?;
    Ok(status
        .code()
        .or(status.signal().map(|signal| 128 + signal))
        .unwrap_or_default() as u8)
}

/// Ends what the command left behind, as the end of a container would. Each death may bring further orphans.
fn end_orphans() -> Result<()> {
    loop {
        for child in fs::read_to_string("/proc/thread-self/children")?.split_whitespace() {
            _ = Pid::from_raw(child.parse()?).map(|child| kill_process(child, Signal::KILL));
        }
        if wait(WaitOptions::empty()).is_err() {
            return Ok(());
        }
    }
}

fn link(folder: &Path) -> Result<System> {
    narrate("1. Starting OpenBao with TLS, etcd and the Kubernetes API server, on loopback.");
    let (store, kubernetes) = thread::scope(|scope| {
        let store = scope.spawn(|| Store::start(&folder.join("store"), Storage::Memory));
        let kubernetes = Kubernetes::start(&folder.join("kubernetes"));
        (store.join(), kubernetes)
    });
    let (store, kubernetes) = (
        store.map_err(|_| anyhow!("the store's start failed"))??,
        Arc::new(kubernetes?),
    );

    narrate("2. Linking the cluster to the store, which it never reaches itself.");
    let plan = Plan {
        folder,
        cluster: "demo",
        operator_namespace: DEFAULT_NAMESPACE,
        store_variables: &[],
    };
    System::set_up(store, &kubernetes, &plan)
}

fn with_secret(system: &System, secret: &str, words: Vec<OsString>) -> Result<Prepared> {
    let kubernetes = &system.operator.kubernetes;
    narrate(&format!(
        "3. Storing the secret at {PATH}, and making a pod of {WORKLOAD} that may read it."
    ));
    system.store.put(PATH, secret)?;
    system.eu.grant(&format!("demo {WORKLOAD} {PATH}"))?;
    let pod = kubernetes.pod(WORKLOAD)?;
    let settings = system.operator.wrapper_settings(
        &pod,
        &kubernetes.pod_token(&pod, POD_TOKEN_AUDIENCE)?,
        PATH,
    )?;
    narrate(
        "4. The wrapper fetches the secret through broker, relay and Port, and starts the command.",
    );
    let mut command = tethered(static_wrapper()?)?;
    command.arg("--").args(words).envs(settings);
    Ok((command, None))
}

fn with_s3_proxy(system: &System, folder: &Path, words: Vec<OsString>) -> Result<Prepared> {
    narrate(
        "3. Starting MinIO with the bucket `demo`, and granting its credentials and a Transit key.",
    );
    let backend = Minio::start(&folder.join("minio"), &["demo"])?;
    system
        .store
        .admin("POST", "sys/mounts/transit", json!({ "type": "transit" }))?;
    system.store.put(S3_PATHS[0], backend.credentials())?;
    system
        .eu
        .grant(&format!("demo {WORKLOAD} {}", S3_PATHS.join(" ")))?;

    narrate(
        "4. The proxy gets both through broker, relay and Port. The command gets AWS_ENDPOINT_URL.",
    );
    let proxy = S3Proxy::start(
        &S3Proxy::host(
            &folder.join("proxy"),
            &system.operator,
            WORKLOAD,
            &backend,
            S3_PATHS,
        )?,
        "",
    )?;
    let (program, arguments) = words.split_first().context("there is no command")?;
    let mut command = tethered(program)?;
    command
        .args(arguments)
        .envs(proxy.variables())
        .envs(backend.variables());
    // These would lead an SDK to the caller's own account.
    for name in ["AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_SESSION_TOKEN"] {
        command.env_remove(name);
    }
    Ok((command, Some((proxy, backend))))
}

/// Returns the object's text, and its fields' names.
fn read_secret(file: Option<&Path>) -> Result<(String, Vec<String>)> {
    let made_up = || json!({ "DB_USER": "shop", "DB_PASSWORD": format!("{:016x}", u64::from_be_bytes(random_bytes())) });
    let secret = match file {
        Some(file) => text::trim(&files::read_text(file)?).to_owned(),
        None => made_up().to_string(),
    };
    let name = file.unwrap_or(Path::new("")).display();
    let example = r#"such as {"DB_PASSWORD": "value"}"#;
    // A syntax error gives only its place. One about a type would quote the value.
    let value: &RawValue =
        serde_json::from_str(&secret).with_context(|| format!("{name} is not JSON, {example}"))?;
    let fields =
        serde_json::from_str::<BTreeMap<String, &RawValue>>(value.get()).unwrap_or_default();
    let fields: Vec<_> = fields.into_keys().collect();
    ensure!(
        !fields.is_empty(),
        "{name} must hold one JSON object with at least one field, {example}"
    );
    Ok((secret, fields))
}

fn print_fields(fields: &[String]) -> Vec<OsString> {
    // Not a shell, which drops variables whose names it could not use itself.
    let script = "import os, sys\nfor name in sys.argv[1:]: print(name, os.environ[name], sep='=')";
    ["python3", "-c", script]
        .into_iter()
        .chain(fields.iter().map(String::as_str))
        .map(Into::into)
        .collect()
}
