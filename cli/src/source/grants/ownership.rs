//! Plans for all the owners of one command as if they were one, and then shares the outcome out again.
//!
//! So a grant that moves between their files never leaves the store, and their order does not matter.

use std::collections::BTreeSet;

use cloudtaser_protocol::Label;
use cloudtaser_registry::{Owned, Owners};

/// One thing that can be owned.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Item {
    Workload(String),
    Path(String),
    Enforcement,
    Images(Vec<String>),
    TokenPeriod(u64),
}

pub fn together(owners: &Owners) -> Owned {
    owned_of(owners.values().flat_map(items_of))
}

/// An item goes to those who name it. If nobody does, it stays with those who had it, and if nobody had it, it was
/// adopted by all who name the role. An owner that is left with nothing gets an empty entry.
pub fn share_out(joint: &Owned, named: &Owners, had: &Owners) -> Owners {
    let items_by_owner = |owners: &'_ Owners| -> Vec<(Label, BTreeSet<Item>)> {
        let with_items = |(owner, owned): (&Label, &Owned)| (owner.clone(), items_of(owned));
        owners.iter().map(with_items).collect()
    };
    let holders = |of: &[(Label, BTreeSet<Item>)], item: &Item| -> Vec<Label> {
        let holding = of.iter().filter(|(_, items)| items.contains(item));
        holding.map(|(owner, _)| owner.clone()).collect()
    };
    let named_items = items_by_owner(named);
    let old_items = items_by_owner(had);

    let everyone = named.keys().chain(had.keys());
    let mut shares = Owners::from_iter(everyone.map(|owner| (owner.clone(), Owned::default())));
    for item in items_of(joint) {
        let mut owners = holders(&named_items, &item);
        if owners.is_empty() {
            owners = holders(&old_items, &item);
        }
        if owners.is_empty() {
            owners = named.keys().cloned().collect();
        }
        for owner in owners {
            add(shares.entry(owner).or_default(), item.clone());
        }
    }
    shares
}

fn items_of(owned: &Owned) -> BTreeSet<Item> {
    let mut items = BTreeSet::from_iter(owned.workloads.iter().cloned().map(Item::Workload));
    items.extend(owned.paths.iter().cloned().map(Item::Path));
    items.extend(owned.token_period.map(Item::TokenPeriod));
    if owned.demands.require_enforced {
        items.insert(Item::Enforcement);
    }
    if !owned.demands.images.is_empty() {
        items.insert(Item::Images(owned.demands.images.clone()));
    }
    items
}

fn owned_of(items: impl Iterator<Item = Item>) -> Owned {
    let mut owned = Owned::default();
    items.for_each(|item| add(&mut owned, item));
    owned
}

fn add(owned: &mut Owned, item: Item) {
    match item {
        Item::Workload(workload) => _ = owned.workloads.insert(workload),
        Item::Path(path) => _ = owned.paths.insert(path),
        Item::Enforcement => owned.demands.require_enforced = true,
        Item::Images(images) => owned.demands.images = images,
        Item::TokenPeriod(seconds) => owned.token_period = Some(seconds),
    }
}
