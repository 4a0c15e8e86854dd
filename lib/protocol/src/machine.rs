//! What kind of machine a process runs on, and how that starts a script.

/// The guest kernel's own word, which is no attestation.
pub fn confidential_vm(cpuinfo: &str, exists: impl Fn(&str) -> bool) -> &'static str {
    let flags = cpuinfo
        .lines()
        .find(|line| line.starts_with("flags"))
        .unwrap_or_default();
    let has = |flag| flags.split_whitespace().any(|it| it == flag);
    if has("tdx_guest") {
        "TDX"
    } else if exists("/sys/class/misc/sev-guest") || has("hypervisor") && has("sev_snp") {
        "SEV-SNP"
    } else if has("hypervisor") && has("sev") {
        "SEV"
    } else {
        "none"
    }
}

/// The program that a `#!` line names.
pub fn interpreter(script: &[u8]) -> Option<&[u8]> {
    script
        .strip_prefix(b"#!")?
        .split(u8::is_ascii_whitespace)
        .find(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_could_run_confidential_guests_is_not_one() {
        let kind = |flags| {
            confidential_vm(&format!("processor\t: 0\nflags\t\t: fpu {flags}\n"), |_| {
                false
            })
        };
        assert_eq!(
            [
                "sev sev_snp",
                "hypervisor",
                "hypervisor sev sev_snp",
                "tdx_guest"
            ]
            .map(kind),
            ["none", "none", "SEV-SNP", "TDX"]
        );
    }
}
