//! Runs an app with a stand-in, through a Port and in direct mode.

use std::fs;
use std::path::PathBuf;

use cloudtaser_kube_api::stand_in::StandInSpec;
use cloudtaser_protocol::stand_ins::{Layer, Mount, Part, Source, StandIns};
use serde_json::Value;
use tempfile::TempDir;

use crate::direct;
use crate::support::app::{App, Running, WRAPPER_FAILED};
use crate::support::{Rig, shared, succeeded, unique};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Port,
    Direct,
}

/// An app that has all of a stand-in's keys as files in `$KEYS`.
pub struct Served {
    pub app: App,
    run_folder: TempDir,
}

impl Mode {
    /// The two run at once, since most of a test is waiting.
    pub fn in_each(test: impl Fn(Self) + Sync) {
        std::thread::scope(|scope| {
            for mode in [Self::Port, Self::Direct] {
                let test = &test;
                let thread = std::thread::Builder::new().name(format!("{mode:?} mode"));
                thread.spawn_scoped(scope, move || test(mode)).unwrap();
            }
        });
    }

    pub fn rig(self) -> &'static Rig {
        match self {
            Self::Port => shared(),
            Self::Direct => &direct::RIG,
        }
    }

    /// In a new namespace, with no grant.
    pub fn app(self) -> App {
        let app = App::new(&self.rig().operator, &format!("{}/web", unique("team")), "");
        match self {
            Self::Port => app,
            Self::Direct => direct::direct(&app),
        }
    }

    pub fn grant(self, app: &App, paths: &str) {
        let cluster = match self {
            Self::Port => "prod",
            Self::Direct => "--direct near",
        };
        self.rig()
            .eu
            .grant(&format!("{cluster} {} {paths}", app.workload()))
            .unwrap();
    }
}

/// As admission sets it up for a volume.
pub fn mounting(spec: Value, optional: bool) -> StandIns {
    let spec: StandInSpec = serde_json::from_value(spec).unwrap();
    let source = Source {
        optional,
        ..spec.check("own").unwrap().every_key()
    };
    let mount = Mount {
        path: "/keys".into(),
        part: Part::Whole,
        is_optional: false,
        layers: vec![Layer::StandIn(source)],
    };
    StandIns {
        mounts: vec![mount],
        ..StandIns::default()
    }
}

impl Served {
    pub fn new(app: &App, spec: Value) -> Self {
        Self::with(app, &mounting(spec, false))
    }

    pub fn with(app: &App, stand_ins: &StandIns) -> Self {
        let run_folder = TempDir::new_in("/dev/shm").unwrap();
        let rotation = stand_ins
            .uses()
            .iter()
            .map(|used| used.source.rotation)
            .max()
            .unwrap();
        let app = app
            .with("STAND_INS", &stand_ins.to_setting().unwrap())
            .with("RUN_FOLDER", run_folder.path().to_str().unwrap())
            .with("ROTATION", rotation.as_str());
        let mut served = Self { app, run_folder };
        served
            .app
            .settings
            .push(("KEYS".into(), served.folder().display().to_string()));
        served
    }

    pub fn start(&self, script: &str) -> Running {
        crate::stand_ins::start(&self.app, script)
    }

    /// It has its files once this returns, and prints `signalled` after each change.
    pub fn stay(&self) -> Running {
        let mut running = self.start(
            "trap 'echo signalled' HUP; trap exit TERM; echo started; while :; do sleep 0.2; done",
        );
        running.prints("started");
        running
    }

    #[track_caller]
    pub fn output_of(&self, script: &str) -> String {
        succeeded(self.start(script).finish())
    }

    #[track_caller]
    pub fn refused(&self) -> String {
        let ran = self.start("echo started").finish();
        assert_eq!(
            (ran.status, ran.stdout.as_str()),
            (Some(WRAPPER_FAILED), ""),
            "{}",
            ran.stderr
        );
        ran.stderr
    }

    pub fn bytes(&self, key: &str) -> Vec<u8> {
        fs::read(self.folder().join(key)).unwrap()
    }

    pub fn text(&self, key: &str) -> String {
        String::from_utf8(self.bytes(key)).unwrap()
    }

    fn folder(&self) -> PathBuf {
        self.run_folder.path().join("mount.0")
    }
}
