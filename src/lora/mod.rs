//! Low-rank adaptation (Hu et al., 2021): a frozen [`Linear`] learns through two thin matrices beside it.

mod heads;
mod peft;
mod peft_writer;
mod sites;

pub(crate) use peft::ADAPTER_CONFIG_FILE;
#[cfg(feature = "hub")]
pub(crate) use peft::ADAPTER_FILES;

use crate::{
    io::Staging,
    nn::{Adapter, AdapterSlot, eval_until_trained},
    origin::{enter, require, require_fraction},
    prelude::*,
};
use heads::Trained;
use sites::{Site, sites_of};
use std::{path::Path, sync::Arc};

/// The keyword arguments of [`Lora::attach`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LoraOptions {
    rank: usize,
    alpha: f64,
    dropout: f64,
    targets: Option<Vec<String>>,
    heads: Vec<String>,
}

impl LoraOptions {
    /// Adapters of this rank on every [`Linear`], with an `alpha` equal to the rank and no dropout.
    #[track_caller]
    pub fn new(rank: usize) -> LoraOptions {
        let _op = enter("LoraOptions::new");
        require!(rank > 0, "the rank must be at least one");
        LoraOptions { rank, alpha: rank as f64, dropout: 0.0, targets: None, heads: Vec::new() }
    }

    /// An adapter's output is scaled by `alpha / rank`.
    pub fn alpha(self, alpha: f64) -> LoraOptions {
        LoraOptions { alpha, ..self }
    }

    /// The dropout on an adapter's input. It is on until the model's next `eval`.
    pub fn dropout(self, dropout: f64) -> LoraOptions {
        LoraOptions { dropout, ..self }
    }

    /// Only the layers whose dotted paths end in one of these, such as `"q_proj"` or `"attn.c_proj"`.
    ///
    /// In a [`MultiheadAttention`], `q_proj`, `k_proj` and `v_proj` are adapted only when they are named here.
    pub fn targets(self, targets: &[impl AsRef<str>]) -> LoraOptions {
        LoraOptions { targets: Some(targets.iter().map(|target| target.as_ref().to_owned()).collect()), ..self }
    }

    /// The modules whose paths end in one of these, such as a new `"classifier"`, are trained whole and saved with the
    /// adapters. As in `peft`, that also takes a `pre_classifier`.
    pub fn modules_to_save(self, modules: &[impl AsRef<str>]) -> LoraOptions {
        LoraOptions { heads: modules.iter().map(|module| module.as_ref().to_owned()).collect(), ..self }
    }
}

/// The adapters on one model. As a module it holds their state alone, so that is what [`save`] writes.
///
/// The model runs, moves and lists its adapters as its own. Dropping this handle leaves them there.
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let model = Sequential::new().add(Linear::new(16, 64)).add(Relu).add(Linear::new(64, 4));
/// let lora = Lora::attach(&model, LoraOptions::new(2));
/// let mut optimizer = AdamW::new(lora.parameters(), 1e-3);
/// model.forward(&Tensor::randn([8, 16])).square().mean().backward();
/// optimizer.step();
/// lora.merge();
/// assert_eq!(model.parameters().len(), 4);
/// ```
#[derive(Debug)]
pub struct Lora {
    sites: Vec<Site>,
    heads: Vec<Trained>,
}

impl Lora {
    /// Freezes the model, and gives its layers adapters that at first change nothing. Those of halves are in `f32`.
    ///
    /// # Panics
    /// If a target matches no layer, or a layer has an adapter already.
    #[track_caller]
    pub fn attach(model: &(impl Module + ?Sized), options: LoraOptions) -> Lora {
        let (_op, mut sites) = (enter("Lora::attach"), sites_of(model));
        if let Some(targets) = &options.targets {
            for target in targets {
                require!(
                    sites.iter().any(|site| site.matches(target)),
                    "no `Linear` has a path that ends in {target:?}"
                );
            }
            sites.retain(|site| targets.iter().any(|target| site.matches(target)));
        }
        let heads = heads::ending_in(model, &options.heads);
        let is_wanted = |site: &Site| site.slot.rows.is_none() || options.targets.is_some();
        sites.retain(|site| is_wanted(site) && !heads.iter().any(|head| head.is(&site.weight)));
        require!(!sites.is_empty(), "there is no `Linear` to adapt");
        let mut adapters = Vec::new();
        for site in &sites {
            require!(site.slot.get().is_none(), "{:?} has an adapter already. Merge or remove it first", site.path);
            adapters.push(Adapter::new(&site.matrix(), &options));
        }
        Lora::install(model, sites, adapters, heads)
    }

    /// Freezes the model, and gives it the adapters that [`save`] or `peft` wrote. An error changes nothing.
    ///
    /// For `peft`'s, give the folder or the weights' file in it. Their dropout is off until the model's next `train`,
    /// and the others have none.
    pub fn load(model: &(impl Module + ?Sized), path: impl AsRef<Path>) -> Result<Lora> {
        let path = &peft::weights_file(path.as_ref());
        let (mut state, mut dropout) = (load_tensors(path)?, 0.0);
        if peft::wrote(&state, path) {
            (state, dropout) = peft::convert(&state, path, &model.state_dict(), &sites_of(model))?;
        }
        // On slots of their own until they are whole.
        let (mut sites, mut draft) = (Vec::new(), Vec::new());
        for site in sites_of(model) {
            let Some(down) = state.get(&site.name(Adapter::DOWN)) else { continue };
            if site.slot.get().is_some() {
                return Err(Error::file(path, format_args!("the model's {:?} has an adapter already", site.path)));
            }
            let (weight, slot) = (site.matrix(), AdapterSlot::default());
            let &[rank @ (1..), _] = down.shape() else {
                return Err(Error::file(
                    path,
                    format_args!("{} is {:?}, not a matrix", site.name(Adapter::DOWN), down.shape()),
                ));
            };
            if down.shape()[1] != weight.size(1) {
                let reason =
                    format!("{} is {:?}, for a weight of {:?}", site.name(Adapter::DOWN), down.shape(), weight.shape());
                return Err(Error::file(path, reason));
            }
            slot.set(Some(Adapter::new(&weight, &LoraOptions::new(rank).dropout(dropout))));
            draft.push(Site { slot, ..site.clone() });
            sites.push(site);
        }
        if sites.is_empty() {
            return Err(Error::file(path, "it has no adapter for any of the model's layers"));
        }
        let heads = heads::stored_in(model, &state).map_err(|reason| Error::file(path, reason))?;
        let draft = Lora { sites: draft, heads: heads.iter().map(Trained::copy).collect() };
        draft.load_state_dict(&state).map_err(|error| match error {
            Error::StateMismatch { .. } => Error::file(path, error),
            _ => error,
        })?;
        eval_until_trained(&draft);
        heads.iter().zip(&draft.heads).for_each(|(head, loaded)| head.take_value(loaded));
        Ok(Lora::install(model, sites, draft.sites.iter().filter_map(|site| site.slot.get()).collect(), heads))
    }

    /// Writes a folder that `peft` opens, as does [`load`](Lora::load). Its earlier files stay until the new ones are whole.
    pub fn save_pretrained(&self, folder: impl AsRef<Path>) -> Result<()> {
        let mut staging = Staging::new(folder.as_ref())?;
        self.stage(&mut staging).and_then(|()| staging.commit(&[]))
    }

    pub(crate) fn stage(&self, staging: &mut Staging) -> Result<()> {
        peft_writer::write(&self.sites, &self.heads, staging)
    }

    /// The adapters that a model has, if it has any.
    pub(crate) fn on(model: &dyn Module) -> Option<Lora> {
        let sites = Vec::from_iter(sites_of(model).into_iter().filter(|site| site.slot.get().is_some()));
        (!sites.is_empty()).then_some(Lora { sites, heads: Vec::new() })
    }

    fn install(
        model: &(impl Module + ?Sized),
        sites: Vec<Site>,
        adapters: Vec<Arc<Adapter>>,
        heads: Vec<Trained>,
    ) -> Lora {
        model.parameters().iter().for_each(|parameter| parameter.set_requires_grad(false));
        sites.iter().zip(adapters).for_each(|(site, adapter)| site.slot.set(Some(adapter)));
        heads.set_requires_grad(true);
        Lora { sites, heads }
    }

    /// Adds each adapter to its layer's weight and takes it off, so the model costs what it did. It stays frozen,
    /// but for any heads that were trained.
    ///
    /// # Panics
    /// If an adapted weight is tied to another part of the model, which the sum would change too.
    #[track_caller]
    pub fn merge(self) {
        let _op = enter("Lora::merge");
        for site in &self.sites {
            require!(!site.is_tied, "the weight of {:?} is tied to another. Leave it out of the targets", site.path);
        }
        for site in &self.sites {
            let Some(adapter) = site.slot.get() else { continue };
            let merged = no_grad(|| autocast(DType::F32, || adapter.added_to(&site.matrix())));
            let merged = site
                .slot
                .rows
                .clone()
                .into_iter()
                .fold(merged, |own, rows| site.weight.tensor().detach().slice_assign(rows, own));
            realize(&[&merged]);
            site.weight.set(merged);
            site.slot.set(None);
        }
    }

    /// Takes the adapters off, so the model computes what it did before them, with its earlier heads. It stays frozen.
    pub fn remove(self) {
        self.heads.iter().for_each(Trained::restore);
        self.sites.iter().for_each(|site| site.slot.set(None));
    }
}

impl Module for Lora {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.sites.iter().for_each(|site| visitor.child(&site.path, &site.slot));
        self.heads.iter().for_each(|head| visitor.child(&format!("{}{}", heads::PREFIX, head.name), head));
    }
}

impl Adapter {
    #[track_caller]
    fn new(weight: &Tensor, options: &LoraOptions) -> Arc<Adapter> {
        require_fraction("dropout", options.dropout);
        let (outputs, inputs, rank) = (weight.size(0), weight.size(1), options.rank);
        let beside = |x: Tensor| x.to(weight.device()).to_dtype(weight.dtype().computed_in());
        Arc::new(Adapter {
            down: Param::new(beside(Linear::new(inputs, rank).weight.tensor().detach())),
            up: Param::new(beside(Tensor::zeros([outputs, rank]))),
            scale: Buffer::new(beside(Tensor::from_vec(vec![(options.alpha / rank as f64) as f32], []))),
            dropout: options.dropout,
            mode: Mode::new(),
        })
    }

    fn added_to(&self, weight: &Tensor) -> Tensor {
        let change = self.up.tensor().widened().matmul(&self.down.tensor().widened()) * self.scale.tensor();
        (weight + change).to_dtype(weight.dtype())
    }
}
