//! The ways into another process's memory that the agent closes. `docs/reference/agent.md` has the table for users.

use clap::ValueEnum;

/// The order must be that of `enum vector` in `bpf/family.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Vector {
    Ptrace,
    ProcessVmReadv,
    ProcessVmWritev,
    PidfdGetfd,
    PerfEventOpen,
    ProcMem,
    ProcEnviron,
    ProcMaps,
    ProcSmaps,
    ProcPagemap,
    ProcAuxv,
    ProcStack,
    ProcSyscall,
    CoreDump,
    ProcKcore,
    DevMem,
    AgentMaps,
    SecretFile,
}

impl Vector {
    pub fn all() -> impl Iterator<Item = Self> {
        Self::value_variants().iter().copied()
    }

    /// Takes the number by which the BPF programs know a vector.
    pub fn from_number(number: u64) -> Option<Self> {
        Self::all().find(|vector| *vector as u64 == number)
    }

    /// The name in flags, statuses and metrics, such as `proc_mem`.
    pub fn name(self) -> String {
        match self.to_possible_value() {
            Some(value) => value.get_name().to_owned(),
            None => String::new(),
        }
    }

    /// The programs in `bpf/hooks.bpf.c` that must all be attached to close this vector.
    pub fn programs(self) -> &'static [&'static str] {
        match self {
            Self::Ptrace => &["attach", "trace_me"],
            Self::ProcessVmReadv | Self::ProcessVmWritev | Self::PidfdGetfd => &["attach"],
            Self::PerfEventOpen => &["profile"],
            Self::CoreDump => &[
                "dump_to_file",
                "dump_to_socket",
                "dump_to_helper",
                "start_helper",
                "ask_for_helper",
            ],
            Self::AgentMaps => &["open_map"],
            Self::ProcMem
            | Self::ProcEnviron
            | Self::ProcMaps
            | Self::ProcSmaps
            | Self::ProcPagemap
            | Self::ProcAuxv
            | Self::ProcStack
            | Self::ProcSyscall
            | Self::ProcKcore
            | Self::DevMem
            | Self::SecretFile => &[
                "open_file",
                "receive_file",
                "use_file",
                "query_file",
                "map_file",
            ],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chart_can_accept_a_gap_in_each() {
        let schema: serde_json::Value = include_str!("../../packaging/chart/values.schema.json")
            .parse()
            .unwrap();
        let named = schema
            .pointer("/properties/ebpf/properties/acceptedGaps/items/enum")
            .unwrap();
        assert_eq!(
            *named,
            serde_json::Value::from_iter(Vector::all().map(Vector::name))
        );
    }
}
