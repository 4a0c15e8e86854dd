//! Breaks one part at a time under a steady flow of starts and objects, and then all of them at once.

mod parts;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use cloudtaser_host::note;
use serde_json::json;

use self::parts::{CLUSTER, Fault, Part, Parts};
use crate::kubernetes::Kubernetes;
use crate::load::{Bucket, Load, PATH, Pod, Way};
use crate::{eventually, until};

/// After so many objects, a new S3 proxy starts and reads the last one.
const OBJECTS_FOR_EACH_NEW_PROXY: usize = 5;
const BETWEEN_STARTS: Duration = Duration::from_millis(700);
/// From under a link's idle timeout to over it.
const FAULT_SECONDS: std::ops::Range<u64> = 2..14;

pub struct Outcome {
    pub faults: usize,
    pub starts: usize,
    /// Written and read through the S3 proxy.
    pub objects: usize,
    pub slowest_start: Duration,
    /// From the last part's return to the first delivery.
    pub recovery: Duration,
    pub breaches: Vec<String>,
}

struct Start {
    pod: String,
    took: Duration,
    breach: Option<String>,
}

struct Run<'a> {
    parts: &'a Parts,
    load: Load<'a>,
    is_over: AtomicBool,
}

/// The seed gives the faults, their order and their lengths.
pub fn run(
    folder: &Path,
    kubernetes: &Arc<Kubernetes>,
    seed: u64,
    length: Duration,
) -> Result<Outcome> {
    let parts = Parts::start(folder, kubernetes)?;
    let ([store, ..], [(eu, _), _]) = (&parts.stores, &parts.ports);
    let run = Run {
        parts: &parts,
        load: Load::set_up(
            folder,
            store,
            eu,
            CLUSTER,
            &parts.operator,
            parts.service.address,
        )?,
        is_over: AtomicBool::new(false),
    };
    let (with_variable, with_files) = (
        run.load.new_pod(Way::Annotation)?,
        run.load.new_pod(Way::Certificate)?,
    );
    let apps = [with_variable.keep_running()?, with_files.keep_running()?];
    let bucket = run.load.start_proxy()?;
    bucket.put("first", "first")?;

    let (faults, starts, objects, certificate) = thread::scope(|scope| {
        let run = &run;
        let starters = Way::MIX.map(|way| scope.spawn(move || run.keep_starting(way)));
        let objects = scope.spawn(|| run.keep_moving_objects(&bucket));
        let certificate = scope.spawn(|| run.keep_checking_certificate(&with_files));
        let faults = run.break_one_at_a_time(seed, length);
        run.is_over.store(true, Ordering::Relaxed);
        let starts = starters
            .into_iter()
            .map(outcome_of)
            .collect::<Result<Vec<_>>>();
        (faults, starts, outcome_of(objects), outcome_of(certificate))
    });
    let (faults, mut starts) = (faults?, Vec::from_iter(starts?.into_iter().flatten()));
    let slowest_start = starts
        .iter()
        .map(|start| start.took)
        .max()
        .unwrap_or_default();
    let after_all = run.break_everything(seed)?;
    let recovery = after_all.took;
    starts.push(after_all);

    let records = run
        .parts
        .ports
        .iter()
        .map(|(host, _)| host.audit())
        .collect::<Result<Vec<_>>>()?
        .concat();
    let allowed = records.iter().filter(|record| {
        record
            .get("result")
            .is_some_and(|result| result == "allowed")
    });
    let recorded = BTreeSet::from_iter(allowed.filter_map(|record| record.get("pod")?.as_str()));
    let unrecorded = |start: &Start| {
        (!recorded.contains(start.pod.as_str()))
            .then(|| format!("{} has no audit record", start.pod))
    };
    let mut breaches = Vec::from_iter(
        starts
            .iter()
            .filter_map(|start| start.breach.clone().or_else(|| unrecorded(start))),
    );
    for app in &apps {
        if !app.is_running() || app.log().matches("the app starts").count() != 1 {
            breaches.push(format!("a running app was disturbed:\n{}", app.log()));
        }
    }
    eventually("a change", || store.put(PATH, json!({ "PW": "changed" })))?;
    let [app_with_variable, _] = &apps;
    let checks = [
        (
            "the S3 proxy failed its client",
            objects
                .as_ref()
                .map(drop)
                .map_err(|error| anyhow!("{error:#}")),
        ),
        (
            "the S3 proxy did not outlast it all",
            bucket.check("first", "first"),
        ),
        ("a running app's certificate lapsed", certificate),
        (
            "a variable's watch died",
            app_with_variable.wait_for_log("the app starts", 2),
        ),
        (
            "a file's watch died",
            until("the file to change", || {
                with_files.file("PW").is_ok_and(|value| value == "changed")
            }),
        ),
    ];
    for (breach, outcome) in checks {
        breaches.extend(outcome.err().map(|error| format!("{breach}: {error:#}")));
    }
    Ok(Outcome {
        faults,
        starts: starts.len(),
        objects: objects.unwrap_or_default(),
        slowest_start,
        recovery,
        breaches,
    })
}

fn outcome_of<T>(thread: ScopedJoinHandle<'_, Result<T>>) -> Result<T> {
    thread.join().ok().context("a thread failed")?
}

impl Run<'_> {
    fn break_one_at_a_time(&self, seed: u64, length: Duration) -> Result<usize> {
        let (mut random, started, mut left, mut count) = (
            fastrand::Rng::with_seed(seed),
            Instant::now(),
            Vec::new(),
            0,
        );
        while started.elapsed() < length {
            if left.is_empty() {
                left = Fault::all();
            }
            let (fault, seconds) = (
                left.swap_remove(random.usize(..left.len())),
                random.u64(FAULT_SECONDS),
            );
            note!(
                "{:5} s  {fault:?} for {seconds} s",
                started.elapsed().as_secs()
            );
            self.parts.cause(fault)?;
            thread::sleep(Duration::from_secs(seconds));
            self.parts
                .mend(fault)
                .with_context(|| format!("after {fault:?}"))?;
            count += 1;
        }
        Ok(count)
    }

    fn break_everything(&self, seed: u64) -> Result<Start> {
        let mut all = Vec::from_iter(Part::all());
        all.iter()
            .try_for_each(|part| self.parts.cause(Fault::Kill(*part)))?;
        fastrand::Rng::with_seed(seed).shuffle(&mut all);
        self.parts.bring_back(&all)?;
        self.start_one(Way::Annotation)
    }

    fn goes_on(&self) -> bool {
        thread::sleep(BETWEEN_STARTS);
        !self.is_over.load(Ordering::Relaxed)
    }

    fn keep_starting(&self, way: Way) -> Result<Vec<Start>> {
        let mut starts = Vec::new();
        while self.goes_on() {
            starts.push(self.start_one(way)?);
        }
        ensure!(!starts.is_empty(), "nothing was started");
        Ok(starts)
    }

    fn start_one(&self, way: Way) -> Result<Start> {
        let (started, pod) = (Instant::now(), self.load.new_pod(way)?);
        let breach = pod
            .run_once()
            .err()
            .map(|error| format!("{}: {error:#}", pod.name));
        Ok(Start {
            pod: pod.name,
            took: started.elapsed(),
            breach,
        })
    }

    /// Returns how many. The running proxy has its keys, so its client gets no second attempt. A new one's may wait.
    fn keep_moving_objects(&self, bucket: &Bucket) -> Result<usize> {
        let mut count = 0;
        while self.goes_on() {
            count += 1;
            let (name, content) = (count.to_string(), count.to_string().repeat(50_000));
            bucket.put(&name, &content)?;
            bucket.check(&name, &content)?;
            if count % OBJECTS_FOR_EACH_NEW_PROXY == 0 {
                let other = self.load.start_proxy()?;
                eventually("a new proxy to read", || other.check(&name, &content))?;
            }
        }
        Ok(count)
    }

    fn keep_checking_certificate(&self, pod: &Pod) -> Result<()> {
        while self.goes_on() {
            pod.check_certificate_is_valid()?;
        }
        Ok(())
    }
}
