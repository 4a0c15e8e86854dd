//! The two files in which the Port's copy outlives a restart.

use std::fs;
use std::path::PathBuf;

use cloudtaser_host::files;
use cloudtaser_registry::{Memory, Snapshot};
use tokio::task::block_in_place;

pub(super) struct Disk {
    /// The last copy, for a start while the store is away. With it the Port can still reach its clusters, to tell them
    /// why and to record their requests. No cluster is served from it.
    cache_file: PathBuf,
    pub is_cache_behind: bool,
    memory_file: PathBuf,
    saved_memory: Memory,
    /// Why the memory could not be saved.
    save_fault: Option<String>,
}

impl Disk {
    pub(super) fn new(cache_file: PathBuf, memory_file: PathBuf) -> Self {
        Self {
            cache_file,
            is_cache_behind: true,
            memory_file,
            saved_memory: Memory::default(),
            save_fault: None,
        }
    }

    pub(super) fn load_cache(&self) -> Snapshot {
        let text = files::read_text_up_to(&self.cache_file, Memory::MAX_BYTES).ok();
        text.and_then(|text| Snapshot::from_json(&text))
            .unwrap_or_default()
    }

    /// A damaged file is set aside. All that it held is in the store too, unless that has gone back as well.
    pub(super) fn load_memory(&mut self) -> Memory {
        if self.memory_file.exists() {
            let text = files::read_text_up_to(&self.memory_file, Memory::MAX_BYTES).ok();
            match text.and_then(|text| Memory::from_json(&text)) {
                Some(memory) => self.saved_memory = memory,
                None => {
                    self.save_fault = fs::rename(&self.memory_file, self.damaged_file())
                        .err()
                        .map(|error| error.to_string())
                }
            }
        }
        self.saved_memory.clone()
    }

    pub(super) fn move_cache(&mut self, cache_file: PathBuf) {
        self.cache_file = cache_file;
        self.is_cache_behind = true;
    }

    pub(super) fn save_cache(&mut self, snapshot: &Snapshot) {
        if !std::mem::take(&mut self.is_cache_behind) {
            return;
        }
        if let Err(error) =
            block_in_place(|| files::write_public(&self.cache_file, &snapshot.to_json()))
        {
            tracing::warn!(
                "{error:#}. If the Port starts while the store is away, clusters will not hear why"
            );
        }
    }

    pub(super) fn save_memory(&mut self, memory: &Memory) {
        if *memory == self.saved_memory {
            return;
        }
        let saved = block_in_place(|| files::replace(&self.memory_file, memory.to_json(), 0o640));
        if saved.is_ok() {
            self.saved_memory = memory.clone();
        }
        self.save_fault = saved.err().map(|error| format!("{error:#}"));
    }

    pub(super) fn retry_memory(&mut self, memory: &Memory) {
        if self.save_fault.is_some() {
            self.save_memory(memory);
        }
    }

    pub(super) fn memory_fault(&self) -> Option<String> {
        if let Some(fault) = &self.save_fault {
            return Some(format!(
                "{fault}. Mend that, or a restart makes the Port forget what was withdrawn."
            ));
        }
        let damaged = self.damaged_file();
        damaged.exists().then(|| {
            format!(
                "the Port could not read its record of withdrawals, and knows only those that the store has. If the \
                 store was restored, repeat the others. Then delete {}.",
                damaged.display()
            )
        })
    }

    fn damaged_file(&self) -> PathBuf {
        cloudtaser_port_config::damaged_memory_file(&self.memory_file)
    }
}
