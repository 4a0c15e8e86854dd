//! Moves workloads to CloudTaser. A Secret gets a stand-in, and its workloads are restarted. A workload of another
//! injector gets a patch, which `discover` and `protect` work out with the same code, in `planner`.

mod annotations;
mod bank_vaults;
mod change;
mod copiers;
pub mod discover;
pub mod export;
mod health_watch;
mod helm_releases;
mod kustomize;
mod moves;
mod namespace_objects;
mod namespace_plan;
mod outcome;
mod patch;
mod planner;
pub mod protect;
mod pull_secrets;
mod readers;
mod references;
mod rollout;
mod secret_uses;
mod stand_in_uses;
mod stand_ins;
mod store_reference;
mod template;
pub mod unprotect;
mod unused;
mod vault_injector;
