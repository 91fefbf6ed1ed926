// What each term means, by the pattern that finds it in a sentence.

const OF_TOKENS = {
  "tokens?": "A piece of a word. The model predicts each from those before it.",
  "log-likelihood":
    "The log of the probability given to the right next token. The loss is minus this.",
  "windows?": "A run of tokens from one document, as many as the model is given at once.",
  "blamed?": "A feature's part in the fall of the log-likelihood, to first order. Larger is worse.",
  "logits?": "The scores that the network gives each possible next token, before the softmax.",
  "heads?": "The network's last layer, which turns its activations into a score for each token.",
};

const MEANINGS = {
  "Task-IL|task-incremental":
    "The model is told which task an image is from, and chooses only among that task's classes.",
  "Class-IL|class-incremental": "The model chooses among all the classes that it has seen so far.",
  "domain-incremental": "Each task is another kind of image, and all tasks share their outputs.",
  "checkpoints?":
    "The model as it was saved. Checkpoint 2 is the model after task 2, counting from 0.",
  "accounts?": "A decomposition of what a task lost into its causes, which add up to the loss.",
  "competition":
    "What is lost to other tasks' classes: the old classes can be told apart, but newer ones win.",
  "misalignment":
    "What the layer still holds but the rest of the network no longer reads. Its parts are shift, readout and drift.",
  "degradation": "What no linear classifier gets back from this layer.",
  "shift": "The part of misalignment that comes from the layer's mean activation moving.",
  "drift": "The part of misalignment that comes from the activations moving about their mean.",
  "readout angle":
    "The angle between a feature's direction and the direction along which its class is read. Towards 90° it stops helping that class.",
  "readout":
    "All that follows the layer and turns it into class scores: the head, and any later layers.",
  "heads?": "The network's last layer, which turns its activations into a score for each class.",
  "backbones?": "All of the network before its last layer.",
  "sites?":
    'A layer whose activations were recorded. The site "features" is the input of the head.',
  "activations?": "The numbers that a layer puts out for an image.",
  "concepts?|features?":
    "A pattern that a layer responds to, found without labels. It keeps its number through the whole run.",
  "dictionar(?:y|ies)":
    "A layer's list of features, learned from all checkpoints at once by a sparse model (a crosscoder).",
  "blamed?":
    "A feature's part in the fall of the margin, to first order (gradient × activation). Larger is worse.",
  "margins?":
    "The right class's score minus the strongest wrong one's. Below zero the answer is wrong.",
  "logits?": "The scores that the network gives the classes, before the softmax.",
  "fates?": "The kind of change that a feature went through between two checkpoints.",
  "course": "Whether a feature's strength stays, appears, fades or returns over the whole run.",
  "strength": "How far a feature moves the layer's activations: the length of its direction.",
  "directions?": "The vector that a feature adds to the layer's activations.",
  "stability|stable|reproducible":
    "Whether the feature is found again in two separate halves of the images: a correlation, trusted over 0.7.",
  "recoverability|R²":
    "How well one checkpoint alone predicts the feature: 1 is perfectly, and 0 no better than its mean.",
  "capacity": "The share of a dimension that a feature has to itself. It falls as others crowd in.",
  "fires?": "A feature fires on an image if its value there is above zero.",
  "probes?": "A new linear head, fitted to a layer's activations to see what they still hold.",
  "nearest[- ]mean": "Predicting the class whose average activation is most like the image's.",
  "BatchNorm":
    "A layer that rescales activations by running averages, which follow the newest task.",
  "replay(?:ed)?|buffer": "A few stored images of old tasks, trained on again with each new task.",
  "distillation": "Training the network to keep giving the outputs that it gave before.",
  "prompts?": "Learned vectors that steer a frozen network. Each image is given some of them.",
  "points": "Percentage points of accuracy: from 80% to 70% is 10 points.",
  "nats":
    "Units of log-likelihood. One nat lost means that the right answer is 2.7 times less likely.",
  "skip connection": "A path by which information goes round a layer.",
  "95% intervals?": "The range that other samples of test images would give 19 times in 20.",
  "neural collapse":
    "The tendency of a class's activations to shrink onto one point, far from the others'.",
  "signal-to-noise ratio|SNR":
    "The squared distance between two classes' means, over their variance.",
  "active subspace": "The directions spanned by the means of the classes that are being learned.",
  "NC1": "Spread within classes over spread between them. 0 is full collapse.",
  "NC2": "How unequal the class means' lengths and angles are. 0 is perfectly even.",
  "NC3": "The cosine between each class's mean and its row of the head. 1 is full agreement.",
  "NC4": "How often the head picks the class whose mean is nearest.",
  "effective rank": "How many directions are really in use.",
  "FTLE":
    "Finite-time Lyapunov exponent: the log of how much the network magnifies a small change in an image.",
  "NTK|kernel":
    "Neural tangent kernel: how far a training step on one image moves the output for another.",
  "AUC": "The chance that a forgotten image is ranked above a kept one. 0.5 is chance.",
};

/** The terms of a run whose examples are of this kind. */
export function glossary(example) {
  const terms = example === "token" ? { ...MEANINGS, ...OF_TOKENS } : MEANINGS;
  return Object.entries(terms).map(([pattern, meaning]) => ({ pattern, meaning }));
}
