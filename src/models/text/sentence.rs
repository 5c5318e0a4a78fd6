//! The folders of sentence-transformers: a model of text, a pooling, and the layers after it.

use super::{
    heads::Head,
    model::AutoTextModel,
    pooling::{self, Pooling},
};
use crate::{
    generate::refusal,
    io::Config,
    models::{
        Inputs, ModelConfig, PretrainedOptions,
        activation::{self, Activation},
        parts::{Named, STD, module_of, named},
        pretrained::{CONFIG_FILE, MODULES_FILE, Role, Weights, is_inside, loadable, savable},
    },
    prelude::*,
};
use serde_json::{Value, json};
use std::{cmp::Reverse, path::Path};

const SETTINGS_FILES: [&str; 2] = ["sentence_bert_config.json", "config_sentence_transformers.json"];
/// The tokens in a batch of [`SentenceEncoder::embed`]: on the CPU its states stay in the cache, and a GPU it fills.
const BATCH_TOKENS: [usize; 2] = [1 << 10, 1 << 14];

/// A vector for each text, from a folder of sentence-transformers. It takes `[batch, time]` token ids.
///
/// From any other folder of an [`AutoTextModel`], it gives the mean of the last states, or a language model's last token.
///
/// ```no_run
/// use oxyfuse::{models::SentenceEncoder, prelude::*};
///
/// let model = SentenceEncoder::from_pretrained("models/all-MiniLM-L6-v2")?;
/// let vectors = model.embed(&[vec![101, 7592, 102], vec![101, 2204, 2851, 102]])?;
/// println!("{}", vectors.matmul(&vectors.t()));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct SentenceEncoder {
    text: AutoTextModel,
    poolings: Vec<Pooling>,
    /// Each under the name of its folder.
    steps: Vec<Named<Step>>,
    context: usize,
    config: ModelConfig,
}

/// A dense layer, or else a normalisation.
#[derive(Debug, Module)]
struct Step {
    linear: Option<Linear>,
    #[module(skip)]
    activation: Activation,
}

module_of!(SentenceEncoder: text, [steps]);
loadable!(SentenceEncoder);
savable!(SentenceEncoder, |model, state| {
    let step_of = |name: &str| model.steps.iter().find(|step| name.starts_with(&format!("{}.linear.", step.name)));
    let apart = |name: String| {
        step_of(&name).map_or(name.clone(), |step| format!("{}/{}", step.name, &name[step.name.len() + 1..]))
    };
    model.text.stored(state).into_iter().map(|(name, x)| (apart(name), x)).collect()
});

/// The kind and the folder of each module that the file lists.
fn modules(folder: &Path) -> Result<Vec<(&'static str, String, Config)>> {
    let kinds = ["Transformer", "Pooling", "Dense", "Normalize"];
    let known = |class: &str| {
        kinds
            .into_iter()
            .find(|kind| class.starts_with("sentence_transformers.") && class.ends_with(&format!(".{kind}")))
    };
    let read = |entry: Config| {
        let kind = entry.need("type", |entry, key| {
            entry.text(key, format_args!("one of sentence-transformers' {kinds:?}"), known)
        })?;
        let path = entry.need("path", |entry, key| {
            entry.text(key, "a folder in this one", |path| is_inside(path).then(|| path.to_owned()))
        })?;
        Ok((kind, path, entry))
    };
    Config::read_list(&folder.join(MODULES_FILE))?.into_iter().map(read).collect()
}

/// The further files that a folder with modules may have. Those of a module that is not supported are left out.
#[cfg(feature = "hub")]
pub(crate) fn sentence_files(folder: &Path) -> Vec<String> {
    let own = |(kind, path, _): (&str, String, Config)| {
        let weights = crate::models::pretrained::WEIGHTS_FILES;
        let names = match kind {
            "Pooling" => vec![CONFIG_FILE],
            "Dense" => vec![CONFIG_FILE, weights[0], weights[2]],
            _ => Vec::new(),
        };
        names.into_iter().map(move |name| format!("{path}/{name}"))
    };
    SETTINGS_FILES.map(str::to_owned).into_iter().chain(modules(folder).into_iter().flatten().flat_map(own)).collect()
}

/// Of a model that lists no modules.
fn takes_last_token(file: &Config) -> Result<bool> {
    let is_decoder = file.container().is_some() || file.architecture()?.ends_with("ForCausalLM");
    // As llama.cpp numbers them.
    match file.integer("pooling_type").ok().flatten().filter(|_| file.container().is_some()) {
        None | Some(0) => Ok(is_decoder && file.flag("is_causal")? != Some(false)),
        Some(1) => Ok(false),
        Some(3) => Ok(true),
        Some(other) => Err(file.error(format_args!("pooling_type is {other}, not the mean (1) or the last token (3)"))),
    }
}

fn last_token_files(width: usize) -> [(String, Value); 2] {
    let module = |at: usize, path: &str, kind: &str| json!({"idx": at, "name": at.to_string(), "path": path, "type": format!("sentence_transformers.models.{kind}")});
    let pooling =
        json!({"word_embedding_dimension": width, "pooling_mode_lasttoken": true, "pooling_mode_mean_tokens": false});
    [
        (MODULES_FILE.to_owned(), json!([module(0, "", "Transformer"), module(1, "1_Pooling", "Pooling")])),
        (format!("1_Pooling/{CONFIG_FILE}"), pooling),
    ]
}

impl SentenceEncoder {
    fn open(file: &Config, options: PretrainedOptions) -> Result<SentenceEncoder> {
        let folder = file.folder();
        let is_listed = file.container().is_none() && folder.join(MODULES_FILE).exists();
        let listed = is_listed.then(|| modules(folder)).transpose()?;
        let text = AutoTextModel::open_as(file, Some(Head::None), options)?;
        let (mut config, takes_last) = (text.config.clone(), !is_listed && takes_last_token(file)?);
        if takes_last {
            // It is saved without its head, so nothing else would tell that it is a language model.
            config.companions.extend(last_token_files(text.embedding().weight.tensor().size(1)));
        }
        let poolings = vec![if takes_last { pooling::LAST } else { pooling::MEAN }];
        let mut model = SentenceEncoder { context: text.context(), text, poolings, steps: Vec::new(), config };
        let mut longest =
            file.beside("tokenizer_config.json")?.and_then(|tokenizer| tokenizer.size("model_max_length").ok()?);
        for name in SETTINGS_FILES {
            let Some(settings) = file.beside(name)? else { continue };
            ["default_prompt_name", "truncate_dim"].iter().try_for_each(|key| settings.absent(key))?;
            longest = settings.size("max_seq_length")?.or(longest);
            model.config.companions.push((name.to_owned(), settings.to_value()));
        }
        model.context = model.context.min(longest.unwrap_or(usize::MAX));
        listed.map(|listed| model.add_modules(folder, &listed, options)).transpose()?;
        Ok(model)
    }

    fn add_modules(
        &mut self,
        folder: &Path,
        listed: &[(&str, String, Config)],
        options: PretrainedOptions,
    ) -> Result<()> {
        let is_in_order = matches!(listed, [("Transformer", path, _), ("Pooling", ..), rest @ ..]
            if path.is_empty() && rest.iter().all(|module| matches!(module.0, "Dense" | "Normalize")));
        if !is_in_order {
            let reason =
                "the modules must be a Transformer in this folder, a Pooling, and then any of Dense and Normalize";
            return Err(Error::file(folder.join(MODULES_FILE), reason));
        }
        self.config
            .companions
            .push((MODULES_FILE.to_owned(), listed.iter().map(|module| module.2.to_value()).collect()));
        let mut width = self.text.embedding().weight.tensor().size(1);
        for (kind, path, _) in &listed[1..] {
            if *kind == "Normalize" {
                self.steps.push(named(path, Step { linear: None, activation: |x| normalize(x, 2.0, 1, 1e-12) }));
                continue;
            }
            let file = Config::read(&folder.join(path).join(CONFIG_FILE))?;
            self.config.companions.push((Path::new(path).join(CONFIG_FILE).display().to_string(), file.to_value()));
            if *kind == "Pooling" {
                self.poolings = pooling::read(&file)?;
                width = file.product("the width times the poolings", &[width, self.poolings.len()])?;
            } else {
                let outputs = file.count(&["out_features"])?;
                self.steps
                    .push(named(path, Step::dense(&file, [std::mem::replace(&mut width, outputs), outputs], options)?));
            }
        }
        Ok(())
    }

    /// The most tokens of a text that it was made for. Have the tokenizer cut longer ones.
    pub fn context(&self) -> usize {
        self.context
    }

    /// `[batch, features]`, for a padded batch. Unlike [`embed`](Self::embed), it can be trained through.
    #[track_caller]
    pub fn forward_with(&self, inputs: impl Into<Inputs>) -> Tensor {
        let inputs = inputs.into();
        let (states, is_token) = (self.text.forward_with(&inputs), inputs.one_sequence_a_row());
        let pooled = Tensor::cat(&Vec::from_iter(self.poolings.iter().map(|pooling| pooling(&states, &is_token))), 1);
        self.steps
            .iter()
            .fold(pooled, |x, step| (step.activation)(&step.linear.iter().fold(x, |x, layer| layer.forward(&x))))
    }

    /// Each block's input, and then the pooling's. Each is `[batch, time, width]`.
    #[track_caller]
    pub fn hidden_states(&self, inputs: impl Into<Inputs>) -> Vec<Tensor> {
        self.text.hidden_states(inputs)
    }

    /// `[texts, features]` on the CPU, for any number of texts. Those of like length share a batch, so little is padding.
    ///
    /// It is an error if there is no text, or one is empty, is longer than the model allows, or has an id that it lacks.
    pub fn embed(&self, texts: &[impl AsRef<[u32]>]) -> Result<Tensor> {
        let (texts, table) = (Vec::from_iter(texts.iter().map(AsRef::as_ref)), self.text.embedding().weight.tensor());
        let (vocab, most) = (table.size(0), self.text.context());
        for (at, text) in texts.iter().enumerate() {
            if !(1..=most).contains(&text.len()) {
                return Err(refusal(format!("text {at} has {} tokens, not from 1 to {most}", text.len())));
            } else if let Some(id) = text.iter().find(|&&id| id as usize >= vocab) {
                return Err(refusal(format!("text {at} has the id {id}, and the model has {vocab} tokens")));
            }
        }
        let mut order = Vec::from_iter(0..texts.len());
        order.sort_by_key(|&at| Reverse(texts[at].len()));
        let (budget, mut rest, mut rows) =
            (BATCH_TOKENS[usize::from(table.device() != Device::Cpu)], &order[..], Vec::new());
        while let Some(&longest) = rest.first() {
            let batch = rest.split_off(..(budget / texts[longest].len()).clamp(1, rest.len())).unwrap_or_default();
            let inputs = Inputs::padded(&Vec::from_iter(batch.iter().map(|&at| texts[at])), self.text.padding_token());
            let vectors = no_grad(|| self.forward_with(inputs.to(table.device())));
            rows.push(Tensor::from_vec(vectors.try_to_data()?, vectors.shape()));
        }
        if rows.is_empty() {
            return Err(refusal("there is no text to embed"));
        }
        let places = Tensor::from_data(order.iter().map(|&at| at as i64).collect(), [order.len()]).argsort(0);
        Ok(Tensor::cat(&rows, 0).index_select(0, &places))
    }
}

impl Step {
    fn dense(file: &Config, [inputs, outputs]: [usize; 2], options: PretrainedOptions) -> Result<Step> {
        file.absent("use_residual")?;
        for key in ["module_input_name", "module_output_name"] {
            file.one_of(key, Some("sentence_embedding"), &["sentence_embedding"])?;
        }
        let classes = [
            ("Identity", "linear"),
            ("Tanh", "tanh"),
            ("ReLU", "relu"),
            ("GELU", "gelu"),
            ("SiLU", "silu"),
            ("Sigmoid", "sigmoid"),
        ];
        let known =
            |class: &str| activation::find(classes.iter().find(|known| class.rsplit('.').next() == Some(known.0))?.1);
        let activation = file.text(
            "activation_function",
            format_args!("one of PyTorch's {:?}", classes.map(|known| known.0)),
            known,
        )?;
        let linear = Some(options.blank().linear(inputs, outputs, STD, file.flag("bias")? != Some(false)));
        let step = Step { linear, activation: activation.unwrap_or(|x| x.tanh()) };
        Weights::open(file, 0, |name| Role::Plain(name.to_owned()))?.load(step, options)
    }
}

impl Forward for SentenceEncoder {
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.forward_with(ids)
    }
}
