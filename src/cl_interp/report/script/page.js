// A page of sections, such as a comparison or a case study.
import { enliven } from "./blocks.js";
import { explainTerms, listenForTerms } from "./terms.js";

enliven(document.body);
document.querySelectorAll("main > section").forEach(explainTerms);
listenForTerms();
