//! What one template may take. `docs/reference/templates.md` lists these for users.

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

pub const MAX_TEMPLATE_BYTES: usize = 32 * KIB;
/// For blocks and parentheses in a template, and for lists and maps in a value.
pub const MAX_DEPTH: usize = 32;
/// For `else if` and `else with`, in a whole template.
pub const MAX_CHAINED_BRANCHES: usize = 64;
/// As for a whole Kubernetes Secret.
pub const MAX_OUTPUT_BYTES: usize = MIB;
/// For a function's result. A byte that is not text takes four.
pub const MAX_VALUE_BYTES: usize = 4 * MIB;
/// What each member of a list or a map counts for, beside its text.
pub(crate) const BYTES_FOR_A_MEMBER: usize = 24;
/// For all that functions take and give in one run.
pub const MAX_WORK_BYTES: usize = 64 * MIB;
/// For actions and for the iterations of loops, each in one run.
pub const MAX_STEPS: usize = 100_000;
/// For one container.
pub const MAX_CERTIFICATES: usize = 16;
