//! CLIP (Radford et al., 2021), which gives images and texts vectors in one space.

use super::vit::{self, Variant, VisionTransformer};
use crate::{
    io::Config,
    models::{
        Inputs, ModelConfig, PretrainedOptions,
        inputs::pick,
        parts::STD,
        pretrained::{Role, Weights, loadable, savable},
        transformer::{Norm, Pass, Stack},
    },
    prelude::*,
};

const TEXT_DEFAULTS: &str = r#"{"vocab_size": 49408, "hidden_size": 512, "intermediate_size": 2048, "eos_token_id": 49407,
    "num_hidden_layers": 12, "num_attention_heads": 8, "max_position_embeddings": 77, "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5}"#;

/// The settings of the `text` or the `vision` model. Old files have them twice, and then the second wins whole.
pub(super) fn tower(file: &Config, name: &str) -> Result<Config> {
    let own = file.section(&format!("{name}_config_dict"))?.or(file.section(&format!("{name}_config"))?);
    Ok(own.unwrap_or_else(|| file.emptied()).with_defaults(if name == "text" {
        TEXT_DEFAULTS
    } else {
        vit::CLIP_DEFAULTS
    }))
}

/// Both towers of a CLIP. To classify with the vision tower alone, open the folder as an
/// [`AutoImageModel`](super::AutoImageModel).
///
/// Its parameters have the names that `transformers` gives them.
#[derive(Debug, Module)]
pub struct Clip {
    #[module(rename = "text_model.embeddings.token_embedding")]
    tokens: Embedding,
    #[module(rename = "text_model.embeddings.position_embedding")]
    positions: Embedding,
    text_model: Stack,
    vision_model: VisionTransformer,
    text_projection: Linear,
    visual_projection: Linear,
    logit_scale: Param,
    /// Whose state stands for the text. Old files name a wrong one, and mean the greatest id.
    end_token: Option<i64>,
    is_causal: bool,
    #[module(skip)]
    config: ModelConfig,
}

loadable!(Clip);
savable!(Clip, |_, state| state);

impl Clip {
    fn open(file: &Config, options: PretrainedOptions) -> Result<Clip> {
        let init = options.blank();
        file.one_of("model_type", None, &["clip"])?;
        let (text, vision, features) =
            (tower(file, "text")?, tower(file, "vision")?, file.size("projection_dim")?.unwrap_or(512));
        let (spec, layers) = (vit::spec(Variant::Clip, &text)?, text.count(&["num_hidden_layers"])?);
        let role =
            |name: &str| if name.ends_with(".position_ids") { Role::Unused } else { Role::Plain(name.to_owned()) };
        let weights = Weights::open(file, layers + vision.count(&["num_hidden_layers"])?, role)?;
        let (mut text_model, mut config) =
            (Stack::new("encoder.layers", (0..layers).map(|_| spec), init), ModelConfig::read(file)?);
        text_model.norm = Some(Norm::new("final_layer_norm", spec.width, &spec));
        config.set_architecture("CLIP", "Model");
        let vision_model = VisionTransformer::new(Variant::Clip, &vision, false, init)?;
        let model = Clip {
            tokens: init.embedding(text.count(&["vocab_size"])?, spec.width, None),
            positions: init.embedding(text.count(&["max_position_embeddings"])?, spec.width, None),
            text_model,
            text_projection: init.linear(spec.width, features, STD, false),
            visual_projection: init.linear(vision_model.width, features, STD, false),
            vision_model,
            logit_scale: init.normal([], STD),
            end_token: Some(text.need("eos_token_id", Config::integer)?).filter(|&id| id != 2),
            is_causal: text.flag("is_causal")? != Some(false),
            config,
        };
        weights.load(model, options)
    }

    /// `[batch, features]` for `[batch, channels, height, width]` images. They are not normalised.
    #[track_caller]
    pub fn image_features(&self, images: &Tensor) -> Tensor {
        let images = images.to_dtype(self.logit_scale.tensor().dtype());
        self.visual_projection.forward(&self.vision_model.features(&images, false))
    }

    /// `[batch, features]` for `[batch, time]` ids, each row with its end token. They are not normalised.
    #[track_caller]
    pub fn text_features(&self, texts: impl Into<Inputs>) -> Tensor {
        let texts = texts.into();
        let (states, is_token) = (self.read(&texts, &mut Pass::default()), texts.one_sequence_a_row());
        let ranks = self.end_token.map_or_else(|| texts.ids.clone(), |end| texts.ids.eq(end)) * is_token;
        self.text_projection.forward(&pick(&states, &ranks))
    }

    /// `[images, texts]`: the scaled cosine of each pair, which is `transformers`' `logits_per_image`.
    #[track_caller]
    pub fn forward_with(&self, images: &Tensor, texts: impl Into<Inputs>) -> Tensor {
        let [images, texts] =
            [self.image_features(images), self.text_features(texts)].map(|x| normalize(&x, 2.0, 1, 1e-12));
        images.matmul(&texts.t()) * self.logit_scale.tensor().exp()
    }

    /// The vision tower's and the text tower's: each block's input, and then the last output. Each is `[batch, time, width]`.
    #[track_caller]
    pub fn hidden_states(&self, images: &Tensor, texts: impl Into<Inputs>) -> [Vec<Tensor>; 2] {
        let images = images.to_dtype(self.logit_scale.tensor().dtype());
        [
            Pass::hidden_states(|pass| self.vision_model.run(&images, pass)),
            Pass::hidden_states(|pass| self.read(&texts.into(), pass)),
        ]
    }

    #[track_caller]
    fn read(&self, texts: &Inputs, pass: &mut Pass) -> Tensor {
        (pass.tokens, pass.options) =
            (texts.tokens(Some(self.positions.weight.tensor().size(0))), texts.attention(self.is_causal));
        self.text_model.run(self.tokens.forward(&texts.ids) + texts.look_up_positions(&self.positions), pass)
    }
}
