//! The ways into another process's memory that the agent closes. `docs/agent.md` has the table for users.

use clap::ValueEnum;

/// In the order of `enum vector` in `bpf/family.h`.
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

/// Without these no process can be protected at all.
pub const MEMBERSHIP: [&str; 3] = ["forget", "inherit", MARK];
/// The one program that is run, and not attached to a hook.
pub const MARK: &str = "mark";

impl Vector {
    pub fn all() -> impl Iterator<Item = Self> {
        Self::value_variants().iter().copied()
    }

    pub fn name(self) -> String {
        self.to_possible_value()
            .map(|value| value.get_name().to_owned())
            .unwrap_or_default()
    }

    /// Their names in `bpf/guard.bpf.c`.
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
            _ => &["open_file", "use_file", "query_file", "map_file"],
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
