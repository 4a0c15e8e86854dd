//! Loads and attaches the BPF programs, and pins them and their maps so that they go on without the agent.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use cloudtaser_host::files;
use libbpf_rs::{Link, MapCore, MapHandle, Object, ObjectBuilder, PrintLevel};
use parking_lot::Mutex;

use crate::layout::MEMBERS_MAP;
use crate::vectors::Vector;

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hooks.bpf.o"));

/// The folder in the BPF file system that holds the pins of every version.
const TOP_FOLDER: &str = "cloudtaser";
/// Named for the version of the maps' layout.
const PIN_FOLDER: &str = "cloudtaser/v1";
/// Tells the maps that we declare from those that libbpf makes for the programs' constants.
const MAP_PREFIX: &str = "cloudtaser";
const BPF_FS_MAGIC: u32 = 0xcafe_4a11;

pub const MARKING_PROGRAM: &str = "mark";
pub const SEARCH_PROGRAM: &str = "find_held";
/// The agent runs these itself. They are neither attached to a hook nor pinned.
const ITERATORS: [&str; 2] = [MARKING_PROGRAM, SEARCH_PROGRAM];
/// Without these no process can be protected at all.
const ESSENTIAL_PROGRAMS: [&str; 4] = ["forget", "inherit", MARKING_PROGRAM, SEARCH_PROGRAM];
/// These check each use of a descriptor, which the whole node pays for.
const DESCRIPTOR_PROGRAMS: [&str; 3] = ["use_file", "query_file", "map_file"];

/// How long the agent waits for the one before it to end.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);
const HANDOVER_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// libbpf's warnings since the last failure. They include the verifier's log.
static LIBBPF_WARNINGS: Mutex<String> = Mutex::new(String::new());

pub struct Programs {
    pub last_agent_checked_descriptors: bool,
    pin_folder: PathBuf,
    /// By the program's name, what each was loaded with.
    loaded: BTreeMap<String, Arc<Object>>,
    /// By the program's name. Holding a link keeps its program attached, whatever happens to its pin.
    links: BTreeMap<String, Link>,
    maps: BTreeMap<String, MapHandle>,
    /// For each program that is not attached, the reason.
    faults: BTreeMap<&'static str, String>,
}

impl Programs {
    /// Replaces an earlier agent's programs, if there are any. Each new program is attached before the one that it
    /// replaces is let go, and the two share their maps.
    pub fn take_over(bpffs: &Path) -> Result<Self> {
        ensure!(
            is_bpf_file_system(bpffs),
            "{} is no BPF file system. On the node: mount -t bpf bpf /sys/fs/bpf",
            bpffs.display()
        );
        libbpf_rs::set_print(Some((PrintLevel::Warn, collect_libbpf_warning)));
        let mut programs = Self {
            last_agent_checked_descriptors: false,
            pin_folder: bpffs.join(PIN_FOLDER),
            loaded: BTreeMap::new(),
            links: BTreeMap::new(),
            maps: BTreeMap::new(),
            faults: BTreeMap::new(),
        };
        programs.make_pin_folder()?;
        programs.wait_for_previous_agent()?;
        programs.last_agent_checked_descriptors = DESCRIPTOR_PROGRAMS
            .iter()
            .any(|name| programs.pin_folder.join(name).exists());
        programs.load_and_attach_all()?;
        Ok(programs)
    }

    /// Why a program that the vector needs is not attached, if one is not.
    pub fn fault_of(&self, vector: Vector) -> Option<&String> {
        let mut needed = vector.programs().iter();
        needed.find_map(|program| self.faults.get(program))
    }

    pub fn hook_count(&self) -> usize {
        let names = self.links.keys();
        names
            .filter(|name| !ITERATORS.contains(&name.as_str()))
            .count()
    }

    pub fn iterator(&self, name: &str) -> Result<&Link> {
        let link = self.links.get(name);
        link.with_context(|| format!("there is no program {name}"))
    }

    pub fn checks_descriptors(&self) -> bool {
        DESCRIPTOR_PROGRAMS
            .iter()
            .any(|name| self.links.contains_key(*name))
    }

    /// One that the kernel refused at the start stays a gap.
    pub fn attach_descriptor_checks(&mut self) -> Result<()> {
        for name in DESCRIPTOR_PROGRAMS {
            if !self.links.contains_key(name)
                && let Some(object) = self.loaded.get(name).cloned()
            {
                self.attach(&object, name)?;
            }
        }
        Ok(())
    }

    pub fn detach_descriptor_checks(&mut self) -> Result<()> {
        for name in DESCRIPTOR_PROGRAMS {
            if self.links.contains_key(name) {
                files::remove(&self.pin_folder.join(name))?;
                self.links.remove(name);
            }
        }
        Ok(())
    }

    pub fn map(&self, name: &str) -> Result<&MapHandle> {
        let map = self.maps.get(name);
        map.with_context(|| format!("there is no map {name}"))
    }

    pub fn members_pin(&self) -> PathBuf {
        self.pin_folder.join(MEMBERS_MAP)
    }

    /// Puts back any pin that was deleted, so that the protection still outlives this process.
    pub fn restore_pins(&mut self) -> Result<()> {
        self.make_pin_folder()?;
        for (name, map) in &mut self.maps {
            let pin = self.pin_folder.join(name);
            if !pin.exists() {
                tracing::debug!(map = name, "restoring a deleted pin");
                map.pin(pin)?;
            }
        }
        for (name, link) in &mut self.links {
            let pin = self.pin_folder.join(name);
            if !ITERATORS.contains(&name.as_str()) && !pin.exists() {
                tracing::debug!(program = name, "restoring a deleted pin");
                link.pin(pin)?;
            }
        }
        Ok(())
    }

    fn make_pin_folder(&self) -> Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.pin_folder)
            .with_context(|| format!("cannot make {}", self.pin_folder.display()))
    }

    /// The pinned programs let no other process open the maps for as long as their agent runs.
    fn wait_for_previous_agent(&self) -> Result<()> {
        let pin = self.members_pin();
        let started = Instant::now();
        while pin.exists()
            && let Err(error) = MapHandle::from_pinned_path(&pin)
        {
            ensure!(
                started.elapsed() < HANDOVER_TIMEOUT,
                "cannot take over: {error}. Is another agent running on this node?"
            );
            tracing::debug!(%error, "waiting for the previous agent to end");
            std::thread::sleep(HANDOVER_POLL_INTERVAL);
        }
        Ok(())
    }

    /// A program that the kernel refuses only leaves a gap in its vectors, unless it is an essential one.
    fn load_and_attach_all(&mut self) -> Result<()> {
        let names = all_program_names();
        // A load takes a while, so the programs are only loaded one by one to find out which the kernel refuses.
        let loaded_together = self.load(&names);
        if let Err(error) = &loaded_together {
            tracing::debug!("loading the programs one by one: {error:#}");
        }
        for name in names {
            let attached = match &loaded_together {
                Ok(object) => self.attach(object, name),
                Err(_) => self.load_and_attach_one(name),
            };
            if let Err(error) = attached {
                if ESSENTIAL_PROGRAMS.contains(&name) {
                    return Err(error);
                }
                tracing::debug!(program = name, "going on without a program: {error:#}");
                self.faults.insert(name, format!("{error:#}"));
            }
        }
        Ok(())
    }

    fn load_and_attach_one(&mut self, name: &str) -> Result<()> {
        let object = self.load(&[name])?;
        self.attach(&object, name)
    }

    /// libbpf reuses each map that is pinned already, and makes and pins the others.
    fn load(&mut self, names: &[&str]) -> Result<Arc<Object>> {
        // The ELF reader needs aligned bytes, and a copy on the heap is aligned.
        let aligned = OBJECT.to_vec();
        let mut object = ObjectBuilder::default().open_memory(&aligned)?;
        for mut program in object.progs_mut() {
            let is_wanted = names.iter().any(|name| program.name() == *name);
            program.set_autoload(is_wanted);
        }
        for mut map in object.maps_mut() {
            if is_our_map(map.name()) {
                map.set_pin_path(self.pin_folder.join(map.name()))?;
            }
        }
        let object = object
            .load()
            .map_err(|error| kernel_refusal("load", &names.join(", "), &error))?;
        for map in object.maps() {
            if is_our_map(map.name()) {
                let handle = MapHandle::from_pinned_path(self.pin_folder.join(map.name()))?;
                self.maps.insert(map.name().display().to_string(), handle);
            }
        }
        Ok(Arc::new(object))
    }

    fn attach(&mut self, object: &Arc<Object>, name: &str) -> Result<()> {
        let program = object
            .progs_mut()
            .find(|program| program.name() == name)
            .context("there is no such program")?;
        let mut link = program
            .attach()
            .map_err(|error| kernel_refusal("attach", name, &error))?;
        if !ITERATORS.contains(&name) {
            self.make_pin_folder()?;
            // The rename replaces the previous agent's pin in one step, so the hook is never without a pinned program.
            let next_pin = self.pin_folder.join(format!("{name}_next"));
            files::remove(&next_pin)?;
            link.pin(&next_pin)?;
            fs::rename(next_pin, self.pin_folder.join(name))?;
        }
        self.links.insert(name.into(), link);
        self.loaded.insert(name.into(), object.clone());
        Ok(())
    }
}

/// The programs stay attached for as long as an agent still holds their links.
pub fn unpin_all(bpffs: &Path) -> Result<()> {
    files::remove(&bpffs.join(TOP_FOLDER))
}

fn is_bpf_file_system(path: &Path) -> bool {
    match rustix::fs::statfs(path) {
        Ok(file_system) => file_system.f_type as u32 == BPF_FS_MAGIC,
        Err(error) => {
            tracing::debug!(path = %path.display(), %error, "cannot tell the type of a file system");
            false
        }
    }
}

fn is_our_map(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(MAP_PREFIX.as_bytes())
}

/// Each program once, in the order in which they are attached.
fn all_program_names() -> Vec<&'static str> {
    let mut names = ESSENTIAL_PROGRAMS.to_vec();
    for name in Vector::all().flat_map(Vector::programs) {
        if !names.contains(name) {
            names.push(name);
        }
    }
    names
}

fn collect_libbpf_warning(_level: PrintLevel, text: String) {
    LIBBPF_WARNINGS.lock().push_str(&text);
}

fn kernel_refusal(action: &str, programs: &str, error: &libbpf_rs::Error) -> anyhow::Error {
    let warnings = std::mem::take(&mut *LIBBPF_WARNINGS.lock());
    let reason = verifier_reason(&warnings);
    anyhow!("the kernel would not {action} the program {programs}: {error}: {reason}")
}

/// libbpf gives the verifier's reason only as text. The verifier's log ends in that reason and a line of statistics.
fn verifier_reason(warnings: &str) -> &str {
    let log = match warnings.split_once("-- END PROG LOAD LOG") {
        Some((log, _later_warnings)) => log,
        None => warnings,
    };
    log.lines()
        .rfind(|line| !line.is_empty() && !line.starts_with("processed "))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use libbpf_rs::Btf;
    use libbpf_rs::btf::types::Func;

    use super::*;

    #[test]
    fn the_agent_attaches_each_compiled_program_once() {
        let btf = Btf::from_path(concat!(env!("OUT_DIR"), "/hooks.bpf.o")).unwrap();
        let functions = btf.type_by_kind::<Func<'_>>();
        let mut compiled: Vec<_> = functions
            .map(|function| function.name().unwrap().to_owned())
            .collect();
        compiled.sort();
        let mut attached = all_program_names();
        attached.sort();
        assert_eq!(compiled, attached);
    }

    #[test]
    fn the_reason_is_the_verifiers_last_line_before_its_statistics() {
        let warnings = "0: (b7) r0 = 0\nR1 invalid mem access\nprocessed 2 insns\n\n\
                        -- END PROG LOAD LOG --\nlibbpf: failed to load\n";
        assert_eq!(verifier_reason(warnings), "R1 invalid mem access");
        assert_eq!(verifier_reason("first\nno BTF\n"), "no BTF");
    }
}
