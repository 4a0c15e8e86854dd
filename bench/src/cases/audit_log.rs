//! `source report` and `source audit verify` over a long log, which the Port's own code has written.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cloudtaser_audit::{Appender, Container, Entry, Event, LogFiles, Record, Retention, Verdict};
use cloudtaser_protocol::SecretKey;
use cloudtaser_rig::shell::Shell;
use rustix::process::Pid;

use super::megabytes;
use crate::cluster::Cluster;
use crate::report::Figure;

const RECORDS: usize = 1_000_000;
const WORKLOADS: usize = 1000;
/// A Port signs once for each write, and a busy one has about this many records in it.
const RECORDS_IN_A_WRITE: usize = 20;
const ROUNDS: usize = 3;
const MEMORY_NOISE_MB: f64 = 1.0;

const REPORT: &str = "exec cloudtaser-cli source report --grants grants.json --json audit.jsonl";
const SCRIPT: &str = r#"exec python3 -c '
import collections, json
reads = collections.Counter()
for line in open("audit.jsonl"):
    record = json.loads(line)
    for path in record["paths"]:
        reads[path, record["namespace"], record["service_account"]] += 1
'"#;

#[derive(Default)]
struct Runs {
    seconds: Vec<f64>,
    peaks: Vec<f64>,
}

pub fn measure(cluster: &Cluster) -> Result<Vec<Figure>> {
    let folder = tempfile::tempdir_in(&cluster.folder)?;
    let key = Arc::new(SecretKey::generate());
    let long = host_with_log(&folder.path().join("long"), RECORDS, &key)?;
    let short = host_with_log(&folder.path().join("short"), RECORDS / 10, &key)?;
    let verify = format!(
        "exec cloudtaser-cli source audit verify audit.jsonl --key {}",
        key.public()
    );

    let [mut ours, mut of_a_tenth, mut script, mut verifying] = <[Runs; 4]>::default();
    for _ in 0..ROUNDS {
        ours.add(&long, REPORT)?;
        of_a_tenth.add(&short, REPORT)?;
        script.add(&long, SCRIPT)?;
        verifying.add(&long, &verify)?;
    }
    let allowed = of_a_tenth.peaks.iter().copied().fold(0.0, f64::max) + MEMORY_NOISE_MB;
    Ok(vec![
        Figure::new("A report over a million records", "s", &ours.seconds)
            .beside("a Python script that only counts", &script.seconds)
            .at_most_times(1.0),
        Figure::new("Its peak memory", "MB", &ours.peaks)
            .beside("a tenth of the records", &of_a_tenth.peaks)
            .at_most(allowed),
        Figure::new("Verifying those records", "s", &verifying.seconds),
    ])
}

fn host_with_log(folder: &Path, records: usize, key: &Arc<SecretKey>) -> Result<Shell> {
    let shell = Shell::new("auditor", folder)?;
    fs::write(folder.join("grants.json"), "[]")?;
    let files = LogFiles {
        path: folder.join("audit.jsonl"),
        head_file: folder.join("audit-head.json"),
        max_bytes: u64::MAX,
        keep: 1,
        retention: Retention {
            days: 1,
            bytes_of_each_cluster: u64::MAX,
        },
    };
    let mut appender = Appender::new(key.clone());
    for first in (0..records).step_by(RECORDS_IN_A_WRITE) {
        let entries = Vec::from_iter((first..first + RECORDS_IN_A_WRITE).map(delivery));
        appender.append(&files, &Vec::from_iter(&entries))?;
    }
    Ok(shell)
}

fn delivery(number: usize) -> Entry {
    let namespace = format!("team-{}", number % WORKLOADS);
    let record = Record {
        cluster: Some("bench".into()),
        role: Some(format!("{namespace}.web")),
        paths: vec![
            format!("secret/data/{namespace}/db"),
            "secret/data/smtp".into(),
        ],
        container: Some(Container {
            namespace,
            service_account: "web".into(),
            pod: format!("web-{number}"),
            pod_uid: format!("{number:036}"),
            container: "app".into(),
            image: "example/web:1".into(),
            ..Container::default()
        }),
        ..Record::new(Event::Delivery)
    };
    record.finish(Verdict::Allowed)
}

impl Runs {
    fn add(&mut self, shell: &Shell, line: &str) -> Result<()> {
        let began = Instant::now();
        let mut child = shell.command(line).stdout(Stdio::null()).spawn()?;
        // The kernel keeps a process's peak only until it ends.
        let mut peak = 0.0;
        let status = loop {
            peak = megabytes(Pid::from_child(&child), "VmHWM").unwrap_or(peak);
            if let Some(status) = child.try_wait()? {
                break status;
            }
            thread::sleep(Duration::from_millis(2));
        };
        ensure!(status.success(), "{line} ended with {status}");
        self.seconds.push(began.elapsed().as_secs_f64());
        self.peaks.push(peak);
        Ok(())
    }
}
