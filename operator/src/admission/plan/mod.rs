//! Step 2: resolves wishes to a plan. [`Resolver`] does the look-ups, and the other modules decide without I/O.

mod capabilities;
mod config;
mod folders;
mod injection;
mod lifecycle;
mod pod_plan;
mod resolver;
pub mod s3_proxy;
mod secrets;
mod selection;
pub mod stand_ins;
mod target;
#[cfg(test)]
mod tests;
mod wrapper_settings;
mod wrapper_source;

pub use self::folders::Folder;
pub use self::injection::Injection;
pub use self::pod_plan::{PodPlan, choose_store};
pub use self::resolver::Resolver;
pub use self::secrets::Plan;
pub use self::target::{ContainerList, Target, Wrapping};
pub use self::wrapper_settings::wrapper_settings;
pub use self::wrapper_source::WrapperSource;
