//! The charts are compiled in, and a new file in one must not be missed.

fn main() {
    for chart in ["chart", "port-chart", "relay-chart"] {
        println!("cargo::rerun-if-changed=../packaging/{chart}");
    }
}
